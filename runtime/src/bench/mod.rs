//! Measurements of a device's steps, and of a server's turns. Scripts read the reports as JSON, so
//! their fields may only be added to.

mod client;
mod dataset;
mod draft_pass;
mod plot;
pub mod ranks;
pub mod replay;
mod step_report;
pub mod steps;
pub mod tower;

pub use client::Client;
pub use dataset::Conversation;
pub use plot::{Chart, draw};
