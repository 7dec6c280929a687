//! Tools that the client loads on demand.
//!
//! Such a tool is shown in the result that first refers to it. Among the tools at the top of the prompt,
//! each one that is loaded would cost the chat its cached prefix.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

/// The deferred tools that no result has shown yet, by name.
#[derive(Default)]
pub struct Deferred<'a>(HashMap<&'a str, &'a Value>);

impl<'a> Deferred<'a> {
    pub fn among(tools: &'a Value) -> Self {
        let tools = tools.as_array().map_or(&[][..], Vec::as_slice);
        let is_deferred = |tool: &&Value| tool["defer_loading"] == true;
        let is_hosted_search =
            |tool: &Value| tool["type"].as_str().is_some_and(|kind| kind.starts_with("tool_search_tool"));
        // Without a search that the client runs itself, the model would never learn of them.
        if tools.iter().any(is_hosted_search) || tools.iter().all(|tool| is_deferred(&tool)) {
            return Self::default();
        }
        let with_name = |tool: &'a Value| Some((tool["name"].as_str()?, tool));
        Self(tools.iter().filter(is_deferred).filter_map(with_name).collect())
    }

    pub fn names(&self) -> HashSet<String> {
        self.0.keys().map(|&name| name.into()).collect()
    }

    /// The definitions that a result's content loads, in the form that Claude Code tells the model to expect.
    pub fn load(&mut self, content: &Value) -> String {
        let mut lines = String::new();
        for part in content.as_array().into_iter().flatten().filter(|part| part["type"] == "tool_reference") {
            if let Some(tool) = part["tool_name"].as_str().and_then(|name| self.0.remove(name)) {
                let function = json!({
                    "description": tool["description"],
                    "name": tool["name"],
                    "parameters": tool["input_schema"],
                });
                lines += &format!("<function>{function}</function>\n");
            }
        }
        if lines.is_empty() { lines } else { format!("<functions>\n{lines}</functions>") }
    }
}
