//! Llama and its dense kin: SmolLM2, Qwen2.5 with biases, and Qwen3 with normed queries and keys.

use eitri_ir::{Builder, Module, STEP, Type, Value};

use crate::decoder::{Decoder, read_dense_mlp};
use crate::family::Family;
use crate::{Config, Definition, ModelError};

struct Llama {
    decoder: Decoder,
    has_input_biases: bool,
    has_output_bias: bool,
    has_qk_norm: bool,
}

pub(crate) fn define(
    config: &Config,
    family: Family,
    has_tensor: &dyn Fn(&str) -> bool,
) -> Result<Definition, ModelError> {
    let has_biases = family != Family::Qwen2 && config.optional("attention_bias")?.unwrap_or(false);
    let model = Llama {
        decoder: Decoder::read(config, "model.", 0.0, read_dense_mlp(config)?, has_tensor)?,
        has_input_biases: has_biases || family == Family::Qwen2,
        has_output_bias: has_biases,
        has_qk_norm: family == Family::Qwen3,
    };
    // transformers turns whole heads in these families whatever the config says, and other engines heed it.
    if model.decoder.rope.rotary != model.decoder.rope.dim {
        return Err(unsupported("a `partial_rotary_factor`", "RoPE over whole heads in this family"));
    }
    if has_sliding_layers(config)? {
        return Err(unsupported("a sliding window", "attention over the whole context in this family"));
    }
    let mut module = Module::default();
    module.define(STEP, |b| model.step(b))?;
    Ok(model.decoder.definition(module))
}

fn has_sliding_layers(config: &Config) -> Result<bool, ModelError> {
    if let Some(kinds) = config.optional::<Vec<String>>("layer_types")? {
        return Ok(kinds.iter().any(|kind| kind != "full_attention"));
    }
    let has_window = config.optional::<usize>("sliding_window")?.is_some();
    let whole_layers: usize = config.optional("max_window_layers")?.unwrap_or(0);
    Ok(config.optional("use_sliding_window")?.unwrap_or(false)
        && has_window
        && whole_layers < config.size("num_hidden_layers")?)
}

fn unsupported(found: &str, supported: &'static str) -> ModelError {
    ModelError::Unsupported { found: found.into(), supported }
}

impl Llama {
    fn step(&self, b: &mut Builder) -> Vec<Value> {
        let decoder = &self.decoder;
        let tokens = b.param(Type::Tokens);
        let mut x = decoder.embed(b, tokens);
        for index in 0..decoder.layers {
            let scope = format!("model.layers.{index}.");
            x = decoder.layer(b, "layer", &scope, x, |b, x| b.scope("self_attn", |b| self.attention(b, x)));
        }
        decoder.head(b, decoder.prefix, &decoder.head, x)
    }

    fn attention(&self, b: &mut Builder, x: Value) -> Value {
        let Decoder { hidden, heads, kv_heads, norm, rope, .. } = self.decoder;
        let [mut q, mut k, v] = [("q_proj", heads), ("k_proj", kv_heads), ("v_proj", kv_heads)]
            .map(|(name, heads)| affine(b, name, x, heads * rope.dim, self.has_input_biases));
        if self.has_qk_norm {
            q = b.rms_norm("q_norm", q, rope.dim, norm);
            k = b.rms_norm("k_norm", k, rope.dim, norm);
        }
        let mixed = self.decoder.attend(b, q, k, v);
        affine(b, "o_proj", mixed, hidden, self.has_output_bias)
    }
}

fn affine(b: &mut Builder, name: &str, x: Value, outputs: usize, has_bias: bool) -> Value {
    let y = b.linear(name, x, outputs);
    if !has_bias {
        return y;
    }
    b.bias(name, y)
}
