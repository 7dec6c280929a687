//! What a turn demands of its reply, as a grammar.

use eitri_chat::grammar::{Calls, Constraint, Culprit, Shape};
use eitri_chat::schema::Schema;
use eitri_chat::tools::Tool;
use eitri_chat::{Cancellation, Dialect, Reasoning};
use eitri_engine::Model;

use crate::error::ApiError;
use crate::turn::{AnswerSchema, ToolChoice, ToolConfig};

pub struct Demands<'a> {
    pub tools: &'a ToolConfig,
    pub callable: &'a [Tool],
    pub answer: Option<&'a AnswerSchema>,
    pub dialect: Dialect,
    pub reasoning: Reasoning,
    /// The start of the reply that the client has written.
    pub begun: &'a str,
}

impl Demands<'_> {
    pub fn constraint(&self, model: &Model, cancellation: &Cancellation) -> Result<Constraint, ApiError> {
        let is_required = self.tools.choice == ToolChoice::Required;
        let answer = self.answer.map(answer_schema);
        let calls = Calls { tools: self.callable, is_required, is_single: self.tools.is_single };
        let shape = Shape {
            reasoning: self.reasoning,
            answer: answer.as_ref().filter(|_| !is_required),
            dialect: self.dialect,
            calls: (!self.callable.is_empty()).then_some(calls),
        };
        let grammars = model.grammars().map_err(ApiError::invalid)?;
        let mut constraint = grammars.constraint(&shape).map_err(|error| {
            let answer = self.answer.filter(|_| matches!(error.culprit, Culprit::Answer));
            ApiError::of_schema(Some(answer.map_or("tools", |answer| &answer.field)), error)
        })?;
        for token in model.tokenizer.encode(self.begun, false).map_err(ApiError::invalid)? {
            cancellation.check().map_err(ApiError::of_prompt)?;
            constraint.push(token).map_err(|_| {
                ApiError::invalid(
                    "the last message is to be continued, but no reply that fits the schema or `tool_choice` starts so; leave out one of them",
                )
            })?;
        }
        Ok(constraint)
    }
}

/// Generators often write `oneOf` for any union, so only a strict schema is refused for branches that may overlap.
fn answer_schema(answer: &AnswerSchema) -> Schema {
    let mut schema = Schema::exact(&answer.schema);
    if !answer.is_strict {
        schema.gaps.remove("oneOf");
    }
    schema
}
