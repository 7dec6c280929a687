//! Runs the artifacts that `eitri compile` makes. It links neither LLVM nor egg, and knows no model by name.
//!
//! [`Runner`] embeds a model in your program. Requests and replies are the JSON of the server's
//! routes, so tool calls, schemas, prefix reuse and drafts all work as they do there.
//!
//! ```no_run
//! use eitri_runtime::{Options, Runner};
//! use serde_json::json;
//!
//! let mut runner = Runner::open("model.eitri", Options::default().context(8192))?;
//! let reply = runner.chat(&json!({ "messages": [{ "role": "user", "content": "Hello" }] }))?;
//! println!("{}", reply["choices"][0]["message"]["content"]);
//! # Ok::<(), eitri_runtime::Error>(())
//! ```
//!
//! What this page lists stays stable. Hidden modules serve Eitri's compiler and tests, and may change at any time.

#[doc(hidden)]
pub mod bench;

#[doc(hidden)]
pub mod cli;
mod embed;
mod http;
mod inspect;
mod local;
mod printable;
#[doc(hidden)]
pub mod tls;
mod verify;

pub use embed::{Error, Options, Runner};
