//! The names of tensors, without the prefixes that depend on what saved them.

/// transformers' classes nest the language model in the first two, in any order and sometimes thrice over.
/// `torch.compile` and distributed training add the others.
const WRAPPERS: [&str; 4] = ["model.", "language_model.", "_orig_mod.", "module."];
const TEXT_ROOTS: [&str; 5] = ["layers.", "embed_tokens.", "norm.", "lm_head.", MTP];
const VISION_ROOTS: [&str; 2] = ["visual.", "vision_tower."];

pub const MTP: &str = "mtp.";
pub const EMBEDDING: &str = "embed_tokens.weight";
pub const HEAD: &str = "lm_head.weight";

/// The name by which a tensor is looked up. One of an unknown architecture stays as it is.
pub fn bare(name: &str) -> &str {
    let mut rest = name;
    while let Some(inner) = WRAPPERS.iter().find_map(|wrapper| rest.strip_prefix(wrapper)) {
        rest = inner;
    }
    let is_known = TEXT_ROOTS.iter().chain(&VISION_ROOTS).any(|root| rest.starts_with(root));
    if is_known { rest } else { name }
}

/// Whether a bare name is of a tensor that no language model uses. Old Llamas stored RoPE's frequencies.
pub fn is_passed_over(name: &str) -> bool {
    VISION_ROOTS.iter().any(|root| name.starts_with(root)) || name.ends_with(".rotary_emb.inv_freq")
}
