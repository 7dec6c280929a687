//! A model that recites a script, for replies that tiny-hybrid never gives. `clients/reciter.py` describes it.

use serde_json::{Value, json};
use tempfile::{TempDir, TempPath};

use crate::binaries::{Server, client, succeed};
use crate::fixtures::{self, SIXTEEN};

pub const THOUGHT: &str = "I should take the next step.\n";
pub const ANSWER: [&str; 2] = ["All five steps", " are done."];
/// Once this is in its prompt, the model answers.
pub const CUE: &str = "step-5";

/// It thinks where it may, and calls `function` with one parameter in Qwen's XML.
pub fn calling(function: &str, key: &str, value: &str) -> Value {
    let opening = format!("\n<function={function}>\n<parameter={key}>\n");
    let closing = format!("{value}\n</parameter>\n</function>\n");
    json!({ "thought": THOUGHT, "call": ["<tool_call>", opening, closing, "</tool_call>"], "cue": CUE, "answer": ANSWER })
}

/// It never thinks, and says these phrases in place of a call.
pub fn saying(phrases: &[&str]) -> Value {
    json!({ "call": phrases, "cue": CUE, "answer": ANSWER })
}

pub fn checkpoint(script: &Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    succeed(client("reciter.py").arg(folder.path()).arg(script.to_string()));
    folder
}

pub fn artifact(script: &Value) -> TempPath {
    fixtures::compile(checkpoint(script).path(), fixtures::options(SIXTEEN))
}

pub fn serve(script: &Value, flags: &[&str]) -> Server {
    Server::start(&artifact(script), flags)
}
