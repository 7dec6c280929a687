//! How near logits must be to the golden ones. The tests and the trial pack judge them alike.

pub mod compare;
pub mod files;

/// The most that a logit of tiny-hybrid may be off on a GPU, with 16 bits.
pub const LOGIT_TOLERANCE: f32 = 0.15;
/// With four bits, its divergence from the unquantized model may be this many times ModelOpt's.
pub const DIVERGENCE_FACTOR: f64 = 1.5;
