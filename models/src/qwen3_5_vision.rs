//! The vision tower of Qwen3.5 and Qwen3.6: a transformer over one image's patches, which merges each four into
//! the embedding of a token.

use eitri_ir::image::{CHANNELS, GROUP_SIDE, Vision};
use eitri_ir::{Builder, Op, PatchAttention, Type, Value};
use serde_json::json;

use crate::config::{MAX_LAYERS, check_multiple};
use crate::{Config, ModelError};

const PREFIX: &str = "model.visual.";
/// A checkpoint that lacks this tensor was saved without its tower.
pub(crate) const FIRST_WEIGHT: &str = "model.visual.patch_embed.proj.weight";
const NORM_EPS: f64 = 1e-6;
const ROPE_THETA: f64 = 10_000.0;

pub(crate) struct Tower {
    patch_width: usize,
    blocks: usize,
    width: usize,
    heads: usize,
    mlp_width: usize,
    /// The learned grid of positions has this many points.
    grid_points: usize,
    output_width: usize,
}

impl Tower {
    /// `config` is the `vision_config`. The defaults are those of transformers.
    pub fn read(config: &Config, vision: &Vision, hidden: usize) -> Result<Self, ModelError> {
        config.only("hidden_act", &["gelu_pytorch_tanh".into()], "GELU by a tanh")?;
        config.only("deepstack_visual_indexes", &[json!([])], "images that enter only as embeddings")?;
        config.only("in_channels", &[CHANNELS.into()], "red, green and blue")?;
        config.only("spatial_merge_size", &[GROUP_SIDE.into()], "tokens of 2 x 2 patches")?;
        config.only("patch_size", &[vision.patch_side.into()], "the preprocessor's patches")?;
        config.only("temporal_patch_size", &[vision.frames.into()], "the preprocessor's patches")?;
        config.only(
            "out_hidden_size",
            &[hidden.into()],
            "a tower that is as wide at its end as the model",
        )?;
        let width = config.size_or("hidden_size", 1152)?;
        let heads = config.size_or("num_heads", 16)?;
        check_multiple(("hidden_size", width), ("num_heads", heads))?;
        Ok(Self {
            patch_width: vision.patch_width(),
            blocks: config.within_or("depth", 1..=MAX_LAYERS, 27)?,
            width,
            heads,
            mlp_width: config.size_or("intermediate_size", 4304)?,
            grid_points: config.size_or("num_position_embeddings", 2304)?,
            output_width: hidden,
        })
    }

    pub fn encode(&self, b: &mut Builder) -> Vec<Value> {
        let patches = b.param(Type::rows(self.patch_width));
        let [mut x] = b.call("patch_embedding", PREFIX, &[patches], |b, x| [self.embed(b, x[0])]);
        for index in 0..self.blocks {
            [x] = b
                .call("tower_block", &format!("{PREFIX}blocks.{index}."), &[x], |b, x| [self.block(b, x[0])]);
        }
        b.call("merger", &format!("{PREFIX}merger."), &[x], |b, x| [self.merge(b, x[0])]).into()
    }

    fn embed(&self, b: &mut Builder, patches: Value) -> Value {
        let x = affine(b, "patch_embed.proj", patches, self.width);
        let grid = b.weight("pos_embed.weight", &[self.grid_points, self.width]);
        b.op(Op::AddGrid, &[x, grid])
    }

    fn block(&self, b: &mut Builder, x: Value) -> Value {
        let attention = PatchAttention { dim: self.width / self.heads, theta: ROPE_THETA.into() };
        let y = layer_norm(b, "norm1", x);
        let qkv = affine(b, "attn.qkv", y, 3 * self.width);
        let mixed = b.op(Op::PatchAttention(attention), &[qkv]);
        let y = affine(b, "attn.proj", mixed, self.width);
        let x = b.add(x, y);

        let y = layer_norm(b, "norm2", x);
        let inner = affine(b, "mlp.linear_fc1", y, self.mlp_width);
        let inner = b.op(Op::Gelu { tanh: true }, &[inner]);
        let y = affine(b, "mlp.linear_fc2", inner, self.width);
        b.add(x, y)
    }

    fn merge(&self, b: &mut Builder, x: Value) -> Value {
        let x = layer_norm(b, "norm", x);
        let groups = b.op(Op::Merge, &[x]);
        let inner = affine(b, "linear_fc1", groups, b.width(groups));
        let inner = b.op(Op::Gelu { tanh: false }, &[inner]);
        affine(b, "linear_fc2", inner, self.output_width)
    }
}

fn affine(b: &mut Builder, name: &str, x: Value, outputs: usize) -> Value {
    let product = b.linear(name, x, outputs);
    b.bias(name, product)
}

fn layer_norm(b: &mut Builder, name: &str, x: Value) -> Value {
    let weight = b.weight(&format!("{name}.weight"), &[b.width(x)]);
    let normed = b.op(Op::LayerNorm { eps: NORM_EPS.into() }, &[x, weight]);
    b.bias(name, normed)
}
