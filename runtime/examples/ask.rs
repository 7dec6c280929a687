//! Embeds the runner, and streams its answer to a question.
//!
//! `cargo run --release -p eitri-runtime --example ask -- model.eitri "Why is the sky blue?"`

use std::io::{self, Write};
use std::ops::ControlFlow;

use eitri_runtime::{Options, Runner};
use serde_json::json;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, artifact, question] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: ask ARTIFACT QUESTION".into());
    };
    let mut runner = Runner::open(artifact, Options::default().context(2048))?;
    let request = json!({
        "messages": [{ "role": "user", "content": question }],
        "reasoning_effort": "none",
        "temperature": 0,
        "max_tokens": 100,
    });

    let mut out = io::stdout().lock();
    runner.stream_chat(&request, |chunk| {
        let text = chunk["choices"][0]["delta"]["content"].as_str().unwrap_or_default();
        match write!(out, "{text}").and_then(|()| out.flush()) {
            Ok(()) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(()),
        }
    })?;
    Ok(writeln!(out)?)
}
