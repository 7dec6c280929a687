//! Replies as models write them, for the parser of reasoning and tool calls.

use eitri_chat::parser::{Answer, Parser, Piece};
use eitri_chat::tools::Tool;
use eitri_chat::{Dialect, Reasoning};
use serde::Deserialize;
use serde_json::Value;

use crate::fixtures;

#[derive(Clone, Deserialize)]
pub struct Output {
    pub id: String,
    pub format: Dialect,
    pub thinking_open: bool,
    pub tools: Vec<Value>,
    pub output: String,
    /// Whether the token limit ended the output.
    #[serde(default)]
    pub is_cut: bool,
    pub expect: Value,
}

impl Output {
    pub fn all() -> Vec<Self> {
        fixtures::json("tool_calls.json")
    }

    pub fn named(id: &str) -> Self {
        Self::all().into_iter().find(|case| case.id == id).unwrap()
    }

    pub fn tools(&self) -> Vec<Tool> {
        self.tools.iter().filter_map(|tool| Tool::new(&tool["function"])).collect()
    }

    pub fn parser(&self) -> Parser {
        Parser::new(
            if self.thinking_open { Reasoning::Open } else { Reasoning::Possible },
            Some(self.format),
            self.tools().into(),
        )
    }

    pub fn parse(&self, parts: impl IntoIterator<Item = impl AsRef<str>>) -> Answer {
        self.pieces(parts).into_iter().collect()
    }

    pub fn pieces(&self, parts: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<Piece> {
        let mut parser = self.parser();
        let mut pieces: Vec<Piece> = parts.into_iter().flat_map(|part| parser.push(part.as_ref())).collect();
        pieces.extend(parser.finish(self.is_cut));
        pieces
    }
}
