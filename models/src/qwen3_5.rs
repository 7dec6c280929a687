//! The Qwen3.5 and Qwen3.6 hybrid: Gated DeltaNet and gated attention, with an MTP layer.

use eitri_ir::image::Vision;
use eitri_ir::{Builder, DRAFT, ENCODE, GatedDelta, L2Norm, Module, Op, RmsNorm, STEP, Slice, Type, Value};
use serde::Deserialize;

use crate::config::check_multiple;
use crate::decoder::{Decoder, Mlp, read_dense_mlp};
use crate::qwen3_5_vision::{FIRST_WEIGHT, Tower};
use crate::{Config, Definition, ModelError, rope};

const L2_EPS: f64 = 1e-6;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Mixer {
    LinearAttention,
    FullAttention,
}

struct Hybrid {
    decoder: Decoder,
    tower: Option<Tower>,
    mixers: Vec<Mixer>,
    key_heads: usize,
    key_dim: usize,
    value_heads: usize,
    value_dim: usize,
    conv_taps: usize,
}

pub(crate) fn define(
    config: &Config,
    vision: Option<&Vision>,
    has_tensor: &dyn Fn(&str) -> bool,
) -> Result<Definition, ModelError> {
    define_with(config, vision, has_tensor, read_dense_mlp(config)?)
}

pub(crate) fn define_with(
    config: &Config,
    vision: Option<&Vision>,
    has_tensor: &dyn Fn(&str) -> bool,
    mlp: Mlp,
) -> Result<Definition, ModelError> {
    let is_text_only = config.required::<String>("model_type")?.ends_with("_text");
    let prefix = if is_text_only { "model." } else { "model.language_model." };
    let mut model = Hybrid::read(config, Decoder::read(config, prefix, 1.0, mlp, has_tensor)?)?;
    let vision = vision.filter(|_| has_tensor(FIRST_WEIGHT));
    if let Some(vision) = vision {
        model.tower = Some(Tower::read(&config.tower()?, vision, model.decoder.hidden)?);
        model.decoder.rope.axes = Some(rope::axes(config)?);
    }
    let mut module = Module::default();
    module.define(STEP, |b| model.step(b))?;
    // transformers drops the MTP layer when it saves a model, but leaves it in the config.
    let head_was_saved = ["mtp.fc.weight", "mtp.norm.weight"].into_iter().any(has_tensor);
    if config.optional("mtp_num_hidden_layers")?.unwrap_or(0) > 0 && head_was_saved {
        config.only("mtp_num_hidden_layers", &[1.into()], "one MTP layer")?;
        config.only(
            "mtp_use_dedicated_embeddings",
            &[false.into()],
            "an MTP layer that shares the embeddings",
        )?;
        module.define(DRAFT, |b| model.draft(b))?;
    }
    if let Some(tower) = &model.tower {
        module.define(ENCODE, |b| tower.encode(b))?;
    }
    Ok(Definition { vision: vision.cloned(), ..model.decoder.definition(module) })
}

impl Hybrid {
    fn read(config: &Config, decoder: Decoder) -> Result<Self, ModelError> {
        config.only("attention_bias", &[false.into()], "projections without biases")?;
        config.only("attn_output_gate", &[true.into()], "gated attention")?;
        config.only("output_gate_type", &["swish".into(), "silu".into()], "a SiLU gate")?;

        let interval = config.size_or("full_attention_interval", 4)?;
        let by_interval = |layer: usize| {
            if layer.is_multiple_of(interval) { Mixer::FullAttention } else { Mixer::LinearAttention }
        };
        let mixers: Vec<Mixer> = config
            .optional("layer_types")?
            .unwrap_or_else(|| (1..=decoder.layers).map(by_interval).collect());
        if mixers.len() != decoder.layers {
            return Err(ModelError::Config(format!(
                "`layer_types` lists {} layers, but `num_hidden_layers` is {}",
                mixers.len(),
                decoder.layers
            )));
        }
        let key_heads = config.size("linear_num_key_heads")?;
        let value_heads = config.size("linear_num_value_heads")?;
        check_multiple(("linear_num_value_heads", value_heads), ("linear_num_key_heads", key_heads))?;
        Ok(Self {
            decoder,
            tower: None,
            mixers,
            key_heads,
            key_dim: config.size("linear_key_head_dim")?,
            value_heads,
            value_dim: config.size("linear_value_head_dim")?,
            conv_taps: config.size("linear_conv_kernel_dim")?,
        })
    }

    fn step(&self, b: &mut Builder) -> Vec<Value> {
        let prefix = self.decoder.prefix;
        let tokens = b.param(Type::Tokens);
        let mut x = match self.tower {
            Some(_) => self.decoder.embed_with_images(b, tokens),
            None => self.decoder.embed(b, tokens),
        };
        for (index, &mixer) in self.mixers.iter().enumerate() {
            x = self.layer(b, mixer, &format!("{prefix}layers.{index}."), x);
        }
        self.decoder.head(b, prefix, &self.decoder.head, x)
    }

    /// Row i takes token i + 1 and the hidden vector at position i, and predicts token i + 2.
    fn draft(&self, b: &mut Builder) -> Vec<Value> {
        let Decoder { hidden: width, norm, .. } = self.decoder;
        let tokens = b.param(Type::Tokens);
        let hidden = b.param(Type::rows(width));
        let embedded = self.decoder.embed(b, tokens);
        let embedded = b.rms_norm("mtp.pre_fc_norm_embedding", embedded, width, norm);
        let hidden = b.rms_norm("mtp.pre_fc_norm_hidden", hidden, width, norm);
        let both = b.op(Op::Concat, &[embedded, hidden]);
        let x = b.linear("mtp.fc", both, width);
        let x = self.layer(b, Mixer::FullAttention, "mtp.layers.0.", x);
        self.decoder.head(b, "mtp.", &self.decoder.draft_head, x)
    }

    fn layer(&self, b: &mut Builder, mixer: Mixer, scope: &str, x: Value) -> Value {
        match mixer {
            Mixer::LinearAttention => self
                .decoder
                .layer(b, "delta_layer", scope, x, |b, x| b.scope("linear_attn", |b| self.delta_net(b, x))),
            Mixer::FullAttention => self.decoder.layer(b, "attention_layer", scope, x, |b, x| {
                b.scope("self_attn", |b| self.gated_attention(b, x))
            }),
        }
    }

    fn gated_attention(&self, b: &mut Builder, x: Value) -> Value {
        let Decoder { hidden, heads, kv_heads, norm, rope, .. } = self.decoder;
        let dim = rope.dim;
        let q_and_gate = b.linear("q_proj", x, 2 * heads * dim);
        let k = b.linear("k_proj", x, kv_heads * dim);
        let v = b.linear("v_proj", x, kv_heads * dim);
        let [q, gate] = [0, dim].map(|start| b.slice(q_and_gate, Slice { start, len: dim, period: 2 * dim }));
        let q = b.rms_norm("q_norm", q, dim, norm);
        let k = b.rms_norm("k_norm", k, dim, norm);
        let mixed = self.decoder.attend(b, q, k, v);
        let gate = b.sigmoid(gate);
        let gated = b.mul(mixed, gate);
        b.linear("o_proj", gated, hidden)
    }

    fn delta_net(&self, b: &mut Builder, x: Value) -> Value {
        let Self { key_heads, key_dim, value_heads: heads, value_dim, conv_taps: taps, .. } = *self;
        let channels = 2 * key_heads * key_dim + heads * value_dim;
        let qkv = b.linear("in_proj_qkv", x, channels);
        let z = b.linear("in_proj_z", x, heads * value_dim);
        let a = b.linear("in_proj_a", x, heads);
        let beta = b.linear("in_proj_b", x, heads);

        let filter = b.weight("conv1d.weight", &[channels, 1, taps]);
        let history = b.param(Type::Conv { channels, taps });
        let [qkv, history] = b.apply(Op::Conv, &[qkv, filter, history]);
        let qkv = b.silu(qkv);
        let [q, k, v] = GatedDelta::columns(channels, heads * value_dim).map(|columns| b.slice(qkv, columns));
        let [q, k] = [q, k].map(|x| b.op(Op::L2Norm(L2Norm { dim: key_dim, eps: L2_EPS.into() }), &[x]));

        let [a_log, bias] = ["A_log", "dt_bias"].map(|name| b.weight(name, &[heads]));
        let decay = b.op(Op::Decay, &[a, a_log, bias]);
        let beta = b.sigmoid(beta);
        let state = b.param(Type::Recurrent { heads, key_dim, value_dim });
        let [out, state] = b.apply(Op::DeltaRule, &[q, k, v, decay, beta, state]);
        b.keep(history);
        b.keep(state);

        // This is the only norm of the model whose weight is used as stored.
        let out = b.rms_norm("norm", out, value_dim, RmsNorm { offset: 0.0.into(), ..self.decoder.norm });
        let gate = b.silu(z);
        let gated = b.mul(out, gate);
        b.linear("out_proj", gated, self.decoder.hidden)
    }
}
