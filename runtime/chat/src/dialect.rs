//! The ways in which models write tool calls.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::markup::CALL;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Dialect {
    /// `<tool_call>` holds `<function=NAME>` and a `<parameter=KEY>` for each value.
    QwenXml,
    /// `<tool_call>` holds a JSON object with `name` and `arguments`.
    HermesJson,
    /// The whole reply is a JSON object with `name` and `parameters`.
    Llama3Json,
    /// The template writes none of those. Eitri describes the tools itself, and holds the model to Hermes' calls.
    Described,
}

impl Dialect {
    /// The dialect that a chat template's source writes.
    pub fn of(template: &str) -> Self {
        let has = |text: &str| template.contains(text);
        // GLM and MiniMax have Hermes' tag around markup of their own.
        let has_foreign_markup = has("<arg_key>") || has("<invoke");
        if has(CALL) && has("<function=") && has("<parameter=") {
            Self::QwenXml
        } else if has(CALL) && !has_foreign_markup {
            Self::HermesJson
        } else if has("ipython") && has(r#""parameters": "#) && !has("<function=") {
            Self::Llama3Json
        } else {
            Self::Described
        }
    }
}

impl fmt::Display for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::QwenXml => "Qwen's XML",
            Self::HermesJson => "Hermes' JSON",
            Self::Llama3Json => "Llama 3's JSON",
            Self::Described => "Hermes' JSON, described by Eitri",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_that_only_resembles_a_dialect_is_not_taken_for_it() {
        assert_eq!(Dialect::of("<tool_call><function=f><parameter=p>"), Dialect::QwenXml);
        for template in [
            "<seed:tool_call><function=f><parameter=p>",
            "<tool_call>f<arg_key>p</arg_key>",
            r#"<tool_call><invoke name="f">"#,
        ] {
            assert_eq!(Dialect::of(template), Dialect::Described, "{template}");
        }
    }
}
