//! The operations and their attributes. `interp` defines what each one computes.

use serde::{Deserialize, Serialize};

use super::Format;
use super::operands::matmul;

/// A real attribute. It is ordered and hashable so that ops can be e-nodes and map keys.
pub type Real = ordered_float::OrderedFloat<f64>;

macro_rules! attributes {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        $item
    )*};
}

attributes! {
    #[serde(tag = "op", rename_all = "kebab-case")]
    pub enum Op {
        /// A checkpoint tensor, rounded to the result's format. Calls prefix `name` with their scopes.
        Weight { name: String },
        /// A weight filled with one number.
        Constant { value: Real },
        Call { function: String, scope: String },

        /// `(tokens, table)`: the table's row for each token.
        Embed,
        /// `(tokens, table, x)`: the same, but a row that is part of an image takes its row of `x`.
        EmbedOrInput,
        /// `(x, w)`: `x wᵀ`.
        Linear,
        /// `(x, w)`: normalises each run of `len(w)` columns.
        RmsNorm(RmsNorm),
        L2Norm(L2Norm),
        /// `(x, w)`: the same as `rms-norm`, after each run's mean is taken away.
        LayerNorm { eps: Real },
        Add,
        /// `(x, w)`: adds the vector to each row.
        Bias,
        Mul,
        /// `(x, factors)`: multiplies each row by its one number.
        MulRows,
        Silu,
        Sigmoid,
        /// `x Φ(x)`, or its usual approximation by a tanh.
        Gelu { tanh: bool },
        Scale { factor: Real },
        /// `limit tanh(x / limit)`.
        SoftCap { limit: Real },
        /// `(a, a_log, bias)`: `exp(-exp(a_log) softplus(a + bias))`.
        Decay,
        /// `(a, b)`: the columns of `a`, then those of `b`.
        Concat,
        Slice(Slice),
        Rope(Rope),
        /// `(x[, tensor scale])`: `x` rounded to nearest, saturating.
        Quantize { to: Format },
        /// Rounded activations as f32.
        Widen,
        /// `(cache, k, v) -> cache`.
        KvAppend,
        /// `(q, cache)`: each row attends to the committed positions, its ancestors and itself.
        Attention(Scores),
        /// `(x, w, history) -> (y, history)`: depthwise causal convolution along a row's ancestors.
        Conv,
        /// `(q, k, v, decay, beta, state) -> (o, state)`: the gated delta rule.
        DeltaRule,
        /// `(logits)`: each row's best experts, weighted by the softmax of their logits alone.
        Route { chosen: usize },
        /// `(x, stack, routes)`: each chosen expert's `x wᵀ`, side by side. `x` is one input for all, or one for each.
        ExpertLinear,
        /// `(results, routes)`: the weighted sum of the chosen experts' results.
        Combine,
        /// `(x, table)`: adds to each patch a square grid of vectors, sampled bilinearly at the patch's place.
        AddGrid,
        /// `(qkv)`: each patch attends to all of its image.
        PatchAttention(PatchAttention),
        /// Each group's four patches, side by side.
        Merge,
        /// The rows that ask for logits.
        Pick,
        TopK { k: usize },
        /// `(state) -> state`: applies the accepted path of the last tree.
        Commit,

        // Fused ops come only from the compiler's rules. `fused.rs` defines each in plain ops.
        // Those with a `to` round their last activation result, as `quantize` does.
        // All but the matmuls also take rows of f16 in place of f32, as if after a `widen`.
        /// `([residual,] x, w) -> ([sum,] y)`.
        FusedNorm(FusedNorm),
        /// `(x, w, bias)`.
        FusedLayerNorm { eps: Real, to: Format },
        /// `(x, weights..)`: linears that share an input, then an epilogue.
        Matmul(Matmul),
        /// `(q, k, v, cache[, q weight, k weight]) -> (q, cache)`.
        RopeAppend(RopeAppend),
        /// `(q, cache[, gate])`.
        FusedAttention(FusedAttention),
        /// `(qkv, conv weight, history, a, a_log, bias, b, state, z, norm weight) -> (y, history, state)`.
        GatedDelta(GatedDelta),
        /// `(x, gate stack, up stack, routes)`.
        ExpertSwiglu { to: Format },
        /// `(results, routes, shared, gate, residual)`: adds the routed experts and a gated shared one to the stream.
        FusedCombine,
    }

    /// `x / sqrt(mean(x²) + eps) * (offset + w)`.
    #[derive(Copy)]
    pub struct RmsNorm {
        pub eps: Real,
        pub offset: Real,
    }

    /// `x / sqrt(sum(x²) + eps)` over each run of `dim` columns.
    #[derive(Copy)]
    pub struct L2Norm {
        pub dim: usize,
        pub eps: Real,
    }

    /// Columns `start..start + len` of each run of `period` columns.
    #[derive(Copy)]
    pub struct Slice {
        pub start: usize,
        pub len: usize,
        pub period: usize,
    }

    /// How attention departs from `softmax(q Kᵀ / √dim)` over all positions.
    #[derive(Copy, Default)]
    pub struct Scores {
        /// A row sees only this many of the latest positions, its own included.
        pub window: Option<usize>,
        /// It takes the place of `1 / √dim`.
        pub scale: Option<Real>,
        /// The scaled scores are soft-capped at this limit.
        pub cap: Option<Real>,
    }

    /// Turns the first `rotary` of each head's `dim` columns, pairing j with j + rotary / 2.
    #[derive(Copy)]
    pub struct Rope {
        pub dim: usize,
        pub rotary: usize,
        pub theta: Real,
        pub scaling: Option<RopeScaling>,
        /// Without these, every pair turns by the row's position.
        pub axes: Option<RopeAxes>,
    }

    /// Pairs turn by a row's time, height and width in rotation. Once `height` pairs have taken the height, its
    /// turns go to the time, and likewise for the width.
    #[derive(Copy)]
    pub struct RopeAxes {
        pub height: usize,
        pub width: usize,
    }

    /// A row has all queries, then all keys and then all values, in heads of `dim` columns. Queries and keys are
    /// turned as by `rope`: half of their pairs by the patches above, and half by the patches to the left.
    #[derive(Copy)]
    pub struct PatchAttention {
        pub dim: usize,
        pub theta: Real,
    }

    /// A way to slow pairs down for a longer context. The names of its attributes tell which.
    #[derive(Copy)]
    #[serde(untagged, expecting = "`scaling` has {factor}, {factor, low, high, context} or {factor, context, fast, slow, truncate, gain}")]
    pub enum RopeScaling {
        Linear(LinearScaling),
        Llama3(Llama3Scaling),
        Yarn(YarnScaling),
    }

    /// Every pair is slowed by `factor`.
    #[derive(Copy)]
    pub struct LinearScaling {
        pub factor: Real,
    }

    /// A pair that turns fewer than `low` times in `context` positions is slowed
    /// by `factor`, one that turns more than `high` times is not, and those between are blended.
    #[derive(Copy)]
    pub struct Llama3Scaling {
        pub factor: Real,
        pub low: Real,
        pub high: Real,
        pub context: usize,
    }

    /// The same between `slow` and `fast` turns, but blended by the pair's index. `truncate` rounds the indices at
    /// both ends outwards. The columns that turn also grow by `gain`.
    #[derive(Copy)]
    pub struct YarnScaling {
        pub factor: Real,
        pub context: usize,
        pub fast: Real,
        pub slow: Real,
        pub truncate: bool,
        pub gain: Real,
    }

    #[derive(Copy)]
    pub struct FusedNorm {
        pub add: bool,
        pub norm: RmsNorm,
        pub to: Format,
    }

    #[derive(Copy)]
    pub struct Matmul {
        pub epilogue: Epilogue,
        pub to: Format,
    }

    #[derive(Copy)]
    #[serde(rename_all = "kebab-case")]
    pub enum Epilogue {
        /// There is one result for each weight.
        Split,
        /// The same, with each result rounded to f16.
        Halves,
        /// There is one weight, and the input after it is added to the result.
        Add,
        /// The two weights are the gate and the up projection, and there is one result.
        Swiglu,
        /// There is one weight. The results are the logits and their top k.
        TopK(usize),
        /// There is one weight, and a bias after it.
        Bias,
        /// There is one weight, then an input that is added to the result, and then a bias.
        BiasAdd,
        /// The same as `bias`, before a `gelu`.
        BiasGelu { tanh: bool },
    }

    #[derive(Copy)]
    pub struct RopeAppend {
        /// The columns of `q` that hold the queries.
        pub query: Option<Slice>,
        pub norm: Option<RmsNorm>,
        pub rope: Rope,
    }

    #[derive(Copy)]
    pub struct FusedAttention {
        /// The columns of `gate` whose sigmoid scales the result.
        pub gate: Option<Slice>,
        #[serde(default, skip_serializing_if = "Scores::is_plain")]
        pub scores: Scores,
        pub to: Format,
    }

    #[derive(Copy)]
    pub struct GatedDelta {
        pub l2: L2Norm,
        pub norm: RmsNorm,
        pub to: Format,
    }
}

impl Op {
    /// The op's name in IR text.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Weight { .. } => "weight",
            Self::Constant { .. } => "constant",
            Self::Call { .. } => "call",
            Self::Embed => "embed",
            Self::EmbedOrInput => "embed-or-input",
            Self::Linear => "linear",
            Self::RmsNorm(_) => "rms-norm",
            Self::L2Norm(_) => "l2-norm",
            Self::LayerNorm { .. } => "layer-norm",
            Self::Add => "add",
            Self::Bias => "bias",
            Self::Mul => "mul",
            Self::MulRows => "mul-rows",
            Self::Silu => "silu",
            Self::Sigmoid => "sigmoid",
            Self::Gelu { .. } => "gelu",
            Self::Scale { .. } => "scale",
            Self::SoftCap { .. } => "soft-cap",
            Self::Decay => "decay",
            Self::Concat => "concat",
            Self::Slice(_) => "slice",
            Self::Rope(_) => "rope",
            Self::Quantize { .. } => "quantize",
            Self::Widen => "widen",
            Self::KvAppend => "kv-append",
            Self::Attention(_) => "attention",
            Self::Conv => "conv",
            Self::DeltaRule => "delta-rule",
            Self::Route { .. } => "route",
            Self::ExpertLinear => "expert-linear",
            Self::Combine => "combine",
            Self::AddGrid => "add-grid",
            Self::PatchAttention(_) => "patch-attention",
            Self::Merge => "merge",
            Self::Pick => "pick",
            Self::TopK { .. } => "top-k",
            Self::Commit => "commit",
            Self::FusedNorm(_) => "fused-norm",
            Self::FusedLayerNorm { .. } => "fused-layer-norm",
            Self::Matmul(_) => "matmul",
            Self::RopeAppend(_) => "rope-append",
            Self::FusedAttention(_) => "fused-attention",
            Self::GatedDelta(_) => "gated-delta",
            Self::ExpertSwiglu { .. } => "expert-swiglu",
            Self::FusedCombine => "fused-combine",
        }
    }

    /// The op of this name, if it is one that has no attributes.
    pub fn without_attributes(name: &str) -> Option<Self> {
        use Op::*;
        let bare = [
            Embed,
            EmbedOrInput,
            Linear,
            Add,
            Bias,
            Mul,
            MulRows,
            Silu,
            Sigmoid,
            Decay,
            Concat,
            Widen,
            KvAppend,
            Conv,
            DeltaRule,
            ExpertLinear,
            Combine,
            AddGrid,
            Merge,
            Pick,
            Commit,
            FusedCombine,
        ];
        bare.into_iter().find(|op| op.name() == name)
    }

    /// The attributes as IR text spells them.
    pub(crate) fn attributes(&self) -> serde_json::Map<String, serde_json::Value> {
        let Ok(serde_json::Value::Object(mut fields)) = serde_json::to_value(self) else {
            unreachable!("an op serialises as a tagged object")
        };
        fields.shift_remove("op");
        fields
    }

    /// Whether the op stands for several plain ones. [`Op::definition`] gives those.
    pub fn is_fused(&self) -> bool {
        matches!(
            self,
            Self::FusedNorm(_)
                | Self::FusedLayerNorm { .. }
                | Self::Matmul(_)
                | Self::RopeAppend(_)
                | Self::FusedAttention(_)
                | Self::GatedDelta(_)
                | Self::ExpertSwiglu { .. }
                | Self::FusedCombine
        )
    }

    /// The scores of an op that attends.
    pub fn scores(&self) -> Option<Scores> {
        match *self {
            Self::Attention(scores) | Self::FusedAttention(FusedAttention { scores, .. }) => Some(scores),
            _ => None,
        }
    }

    /// Whether its second input is a table, of which it reads only some rows.
    pub fn reads_a_table(&self) -> bool {
        matches!(self, Self::Embed | Self::EmbedOrInput | Self::AddGrid)
    }

    /// Whether its weights are stacks, of which it reads only the chosen experts.
    pub fn reads_experts(&self) -> bool {
        matches!(self, Self::ExpertLinear | Self::ExpertSwiglu { .. })
    }

    /// Whether the result is known at compile time, so that the op launches nothing.
    pub fn is_leaf(&self) -> bool {
        matches!(self, Self::Weight { .. } | Self::Constant { .. })
    }
}

impl Epilogue {
    pub fn has_residual(self) -> bool {
        matches!(self, Self::Add | Self::BiasAdd)
    }

    /// The position of the bias among the op's inputs, if there is one.
    pub fn bias(self) -> Option<usize> {
        let has_bias = matches!(self, Self::Bias | Self::BiasAdd | Self::BiasGelu { .. });
        has_bias.then_some(matmul::RESIDUAL + usize::from(self.has_residual()))
    }
}

impl Scores {
    pub fn is_plain(&self) -> bool {
        *self == Self::default()
    }
}

impl Slice {
    /// The source column of result column `column`.
    pub fn source(&self, column: usize) -> usize {
        column / self.len * self.period + self.start + column % self.len
    }
}
