//! The sparse Qwen3.5 and Qwen3.6: the hybrid, with a mixture of experts in place of every MLP.

use eitri_ir::experts::MAX_EXPERTS;
use eitri_ir::image::Vision;
use eitri_ir::{Builder, Op, Value};

use crate::decoder::dense_mlp;
use crate::{Config, Definition, ModelError, qwen3_5};

struct Experts {
    count: usize,
    chosen: usize,
    width: usize,
    shared_width: usize,
}

pub(crate) fn define(
    config: &Config,
    vision: Option<&Vision>,
    has_tensor: &dyn Fn(&str) -> bool,
) -> Result<Definition, ModelError> {
    config.only("norm_topk_prob", &[true.into()], "weights of experts that add up to 1")?;
    let count = config.within("num_experts", 1..=MAX_EXPERTS)?;
    let experts = Experts {
        count,
        chosen: config.within("num_experts_per_tok", 1..=count)?,
        width: config.size("moe_intermediate_size")?,
        shared_width: config.size("shared_expert_intermediate_size")?,
    };
    qwen3_5::define_with(config, vision, has_tensor, Box::new(move |b, x| experts.mix(b, x)))
}

impl Experts {
    fn mix(&self, b: &mut Builder, x: Value) -> Value {
        let logits = b.linear("gate", x, self.count);
        let routes = b.op(Op::Route { chosen: self.chosen }, &[logits]);
        let results = b.scope("experts.*", |b| self.routed_mlps(b, x, routes));
        let routed = b.op(Op::Combine, &[results, routes]);

        let shared = b.scope("shared_expert", |b| dense_mlp(b, x, self.shared_width));
        let gate = b.linear("shared_expert_gate", x, 1);
        let gate = b.sigmoid(gate);
        let shared = b.op(Op::MulRows, &[shared, gate]);
        b.add(routed, shared)
    }

    /// Each row has the chosen experts' values side by side.
    fn routed_mlps(&self, b: &mut Builder, x: Value, routes: Value) -> Value {
        let hidden = b.width(x);
        let gate = b.expert_linear("gate_proj", x, routes, [self.width, hidden]);
        let up = b.expert_linear("up_proj", x, routes, [self.width, hidden]);
        let gate = b.silu(gate);
        let inner = b.mul(gate, up);
        b.expert_linear("down_proj", inner, routes, [hidden, self.width])
    }
}
