//! The dense Llama family, which includes SmolLM2.

use eitri_ir::{Builder, Module, STEP, Type, Value};

use crate::decoder::Decoder;
use crate::{Config, Definition, ModelError};

pub(crate) fn define(config: &Config) -> Result<Definition, ModelError> {
    let model = Decoder::read(config, "model.", 0.0)?;
    let mut module = Module::default();
    module.define(STEP, |b| {
        let tokens = b.param(Type::Tokens);
        let mut stream = vec![model.embed(b, tokens)];
        for index in 0..model.layers {
            let scope = format!("model.layers.{index}.");
            stream = model
                .layer(b, "layer", &scope, &stream, |b, x| b.scope("self_attn", |b| attention(b, &model, x)));
        }
        model.head(b, model.prefix, &stream)
    })?;
    Ok(model.definition(module))
}

fn attention(b: &mut Builder, model: &Decoder, x: Value) -> Value {
    let q = b.linear("q_proj", x, model.heads * model.rope.dim);
    let k = b.linear("k_proj", x, model.kv_heads * model.rope.dim);
    let v = b.linear("v_proj", x, model.kv_heads * model.rope.dim);
    let mixed = model.attend(b, q, k, v);
    b.linear("o_proj", mixed, model.hidden)
}
