//! Experts that are stored as one tensor for each layer, as Qwen's bf16 checkpoints have them.
//!
//! Definitions name each expert's matrix as quantized checkpoints do: `experts.7.up_proj.weight`. In a stack, that
//! is the second half of the eighth slice of `experts.gate_up_proj`.

/// Where an expert's matrix would lie in a stack.
pub struct Slot {
    pub stack: String,
    pub expert: usize,
    /// The stack has this many matrices for each expert, and this one is the `part`-th.
    pub parts: usize,
    pub part: usize,
}

impl Slot {
    pub fn of(name: &str) -> Option<Self> {
        let (layer, rest) = name.strip_suffix(".weight")?.rsplit_once(".experts.")?;
        let (expert, projection) = rest.split_once('.')?;
        let (stack, parts, part) = match projection {
            "gate_proj" => ("gate_up_proj", 2, 0),
            "up_proj" => ("gate_up_proj", 2, 1),
            "down_proj" => ("down_proj", 1, 0),
            _ => return None,
        };
        Some(Self { stack: format!("{layer}.experts.{stack}"), expert: expert.parse().ok()?, parts, part })
    }
}
