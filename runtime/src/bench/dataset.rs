//! MLPerf's format for recorded conversations: one JSON record a line, each a turn of one role.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

pub struct Conversation {
    pub id: String,
    pub tools: Option<Value>,
    pub messages: Vec<Value>,
    /// For each request, how many of the messages it sends.
    pub turns: Vec<usize>,
}

#[derive(Deserialize)]
struct Record {
    conversation_id: Value,
    role: String,
    system: Option<String>,
    tools: Option<Value>,
    tool_results: Option<Vec<Map<String, Value>>>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl Conversation {
    pub fn read_all(path: &Path) -> Result<Vec<Self>> {
        let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut all: Vec<Self> = vec![];
        let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
        for (number, line) in lines.filter(|(_, line)| !line.trim().is_empty()) {
            Self::add(&mut all, line).with_context(|| {
                format!("line {number} of {} is not a turn in MLPerf's format", path.display())
            })?;
        }
        ensure!(
            all.iter().any(|conversation| !conversation.turns.is_empty()),
            "{} has no turns; give it a user's or a tool's record on each line",
            path.display()
        );
        Ok(all)
    }

    fn add(all: &mut Vec<Self>, line: &str) -> Result<()> {
        let Record { conversation_id, role, system, tools, tool_results, mut rest } =
            serde_json::from_str(line)?;
        let id = conversation_id.as_str().map_or_else(|| conversation_id.to_string(), String::from);
        let index = all.iter().rposition(|known| known.id == id).unwrap_or(all.len());
        if index == all.len() {
            let messages =
                system.map(|text| json!({ "role": "system", "content": text })).into_iter().collect();
            all.push(Self { id, tools: None, messages, turns: vec![] });
        }
        let conversation = &mut all[index];
        conversation.tools = conversation.tools.take().or(tools);
        rest.retain(|key, value| {
            ["content", "reasoning_content", "tool_calls", "tool_call_id"].contains(&key.as_str())
                && !value.is_null()
        });
        for mut message in tool_results.unwrap_or(vec![rest]) {
            message.insert("role".into(), role.clone().into());
            conversation.messages.push(message.into());
        }
        match role.as_str() {
            "user" | "tool" => conversation.turns.push(conversation.messages.len()),
            "assistant" | "system" => {}
            _ => bail!("its role is `{role}`, and must be user, assistant, tool or system"),
        }
        Ok(())
    }
}
