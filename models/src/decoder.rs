//! What every decoder shares: the embedding, the residual stream, the MLP and the head.

use eitri_ir::{Builder, Format, MAX_HEAD_DIM, Module, Op, RmsNorm, Rope, Type, Value};
use serde_json::{Map, Value as Json};

use crate::config::{MAX_LAYERS, MAX_SIZE, check_multiple};
use crate::{Config, Definition, ModelError, rope};

/// How many of the best tokens the device reports for each row.
const TOP_K: usize = 8;

/// What a layer applies after its mixer.
pub(crate) type Mlp = Box<dyn Fn(&mut Builder, Value) -> Value>;

pub(crate) struct Decoder {
    /// What the names of the embedding, the layers and the final norm start with.
    pub prefix: &'static str,
    pub vocabulary: usize,
    pub max_context: usize,
    pub hidden: usize,
    mlp: Mlp,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub rope: Rope,
    pub norm: RmsNorm,
    /// These name the weights of the model's LM head, and of the MTP layer's.
    pub head: String,
    pub draft_head: String,
}

impl Decoder {
    /// `norm_offset` is 1 for models that store their norms' weights centred on zero.
    pub fn read(
        config: &Config,
        prefix: &'static str,
        norm_offset: f64,
        mlp: Mlp,
        has_tensor: &dyn Fn(&str) -> bool,
    ) -> Result<Self, ModelError> {
        config.only("hidden_act", &["silu".into(), "swish".into()], "SiLU")?;
        config.only("mlp_bias", &[false.into()], "MLPs without biases")?;
        config.only("is_causal", &[true.into()], "causal attention")?;
        config.only("per_layer_config", &[Json::Object(Map::new())], "one config for all layers")?;
        // Fine-tuning and quantization both leave a head of its own, under a config that still ties it.
        let is_tied =
            config.optional("tie_word_embeddings")?.unwrap_or(false) && !has_tensor("lm_head.weight");
        let head = if is_tied { format!("{prefix}embed_tokens.weight") } else { "lm_head.weight".into() };

        let hidden = config.size("hidden_size")?;
        let heads = config.size("num_attention_heads")?;
        let kv_heads = config.size_or("num_key_value_heads", heads)?;
        check_multiple(("num_attention_heads", heads), ("num_key_value_heads", kv_heads))?;
        let rope = rope::read(config, config.within_or("head_dim", 1..=MAX_HEAD_DIM, hidden / heads)?)?;
        let eps: f64 = config.within("rms_norm_eps", 0.0..=1.0)?;
        Ok(Self {
            prefix,
            vocabulary: config.within("vocab_size", TOP_K..=MAX_SIZE)?,
            max_context: rope::max_context(config, rope)?,
            hidden,
            mlp,
            layers: config.within("num_hidden_layers", 1..=MAX_LAYERS)?,
            heads,
            kv_heads,
            rope,
            norm: RmsNorm { eps: eps.into(), offset: norm_offset.into() },
            draft_head: if has_tensor("mtp.lm_head.weight") {
                "mtp.lm_head.weight".into()
            } else {
                head.clone()
            },
            head,
        })
    }

    pub fn definition(&self, module: Module) -> Definition {
        Definition { module, vocabulary: self.vocabulary, max_context: self.max_context, vision: None }
    }

    pub fn embed(&self, b: &mut Builder, tokens: Value) -> Value {
        let table = self.embedding(b);
        b.op(Op::Embed, &[tokens, table])
    }

    /// The same, where the rows of images come from a further parameter.
    pub fn embed_with_images(&self, b: &mut Builder, tokens: Value) -> Value {
        let images = b.param(Type::rows(self.hidden));
        let table = self.embedding(b);
        b.op(Op::EmbedOrInput, &[tokens, table, images])
    }

    fn embedding(&self, b: &mut Builder) -> Value {
        b.weight(&format!("{}embed_tokens.weight", self.prefix), &[self.vocabulary, self.hidden])
    }

    /// One pre-norm layer.
    pub fn layer(
        &self,
        b: &mut Builder,
        kind: &str,
        scope: &str,
        x: Value,
        mixer: impl FnOnce(&mut Builder, Value) -> Value,
    ) -> Value {
        let [x] = b.call(kind, scope, &[x], |b, inputs| {
            let x = inputs[0];
            let y = b.rms_norm("input_layernorm", x, self.hidden, self.norm);
            let mixed = mixer(b, y);
            let x = b.add(x, mixed);
            let y = b.rms_norm("post_attention_layernorm", x, self.hidden, self.norm);
            let y = b.scope("mlp", |b| (self.mlp)(b, y));
            [b.add(x, y)]
        });
        x
    }

    /// Causal attention with RoPE, over a KV cache of its own.
    pub fn attend(&self, b: &mut Builder, q: Value, k: Value, v: Value) -> Value {
        let [q, k] = [q, k].map(|x| b.rope(x, self.rope));
        let cache = b.param(Type::Kv { format: Format::F32, heads: self.kv_heads, dim: self.rope.dim });
        let cache = b.op(Op::KvAppend, &[cache, k, v]);
        b.keep(cache);
        b.attention(q, cache)
    }

    /// Applies the final norm, named `{scope}norm`, and the LM head. It returns `(hidden, logits, top)`.
    pub fn head(&self, b: &mut Builder, scope: &str, weight: &str, x: Value) -> Vec<Value> {
        let [hidden] =
            b.call("final_norm", scope, &[x], |b, x| [b.rms_norm("norm", x[0], self.hidden, self.norm)]);
        let [logits, top] =
            b.call(if weight == self.head { "head" } else { "draft_head" }, "", &[hidden], |b, hidden| {
                let picked = b.op(Op::Pick, hidden);
                let w = b.weight(weight, &[self.vocabulary, self.hidden]);
                let logits = b.op(Op::Linear, &[picked, w]);
                [logits, b.op(Op::TopK { k: TOP_K }, &[logits])]
            });
        vec![hidden, logits, top]
    }
}

pub(crate) fn read_dense_mlp(config: &Config) -> Result<Mlp, ModelError> {
    let width = config.size("intermediate_size")?;
    Ok(Box::new(move |b, x| dense_mlp(b, x, width)))
}

pub(crate) fn dense_mlp(b: &mut Builder, x: Value, width: usize) -> Value {
    let gate = b.linear("gate_proj", x, width);
    let up = b.linear("up_proj", x, width);
    let gate = b.silu(gate);
    let inner = b.mul(gate, up);
    b.linear("down_proj", inner, b.width(x))
}
