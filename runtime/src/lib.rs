//! Runs artifacts and serves them. It links neither LLVM nor egg, and knows no model by name.
//!
//! This library is internal to Eitri. The stable interfaces are the commands and the HTTP routes.

mod bench;
pub mod cache;
pub mod chat;
pub mod cli;
pub mod constraint;
mod cost;
pub mod device;
pub mod draft;
pub mod engine;
pub mod model;
pub mod output;
pub mod sampling;
pub mod server;
pub mod text;
pub mod tools;
pub mod verify;
