//! Runs sample text through the model, stage by stage. That lets each NVFP4 weight be rounded for the inputs that it
//! really gets, which already carry the errors of the weights before it. An expert sees too few rows for that, or
//! none, so experts are rounded as they would be without samples.
//!
//! The user's samples also set the scales of activations and of the KV cache. All experts of a layer share one.

mod host;
mod own_text;
mod samples;
pub mod sensitivity;
mod stages;
mod store;
mod walk;

pub use host::Host;
pub use own_text::Writer;
pub use samples::Calibration;
pub use store::Calibrated;
pub use walk::Job;
