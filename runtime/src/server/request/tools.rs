//! Reads the tools that a request offers, and the shape that it demands of the reply.

use eitri_ir::human_bytes;
use serde_json::{Map, Value, json};

use super::fields::{Field, Read};
use crate::constraint::{Calls, Constraint, Shape};
use crate::model::Model;
use crate::output::{Parser, Reasoning};
use crate::tools::Tool;

const MAX_TOOLS: usize = 1024;
const MAX_SCHEMA_BYTES: usize = 256 << 10;
const MAX_SCHEMA_VALUES: usize = 8192;
const MAX_PROPERTIES: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Choice {
    None,
    Auto,
    Required,
}

#[derive(Default)]
pub struct Offer {
    /// All the tools, as the template gets them.
    pub definitions: Vec<Value>,
    /// Those that may be called.
    callable: Vec<Tool>,
    is_required: bool,
    pub is_single: bool,
}

impl Offer {
    pub fn read(body: &Field) -> Read<Self> {
        let (tools, mut offer) = (body.get("tools"), Self::default());
        for tool in tools.items()? {
            if offer.callable.len() == MAX_TOOLS {
                return Err(tools.error(format_args!("may have {MAX_TOOLS} tools; offer fewer")));
            }
            offer.add(&tool)?;
        }
        offer.is_single = body.get("parallel_tool_calls").flag()? == Some(false);
        let choice = body.get("tool_choice");
        match offer.choose(&choice)? {
            Choice::None => offer.callable.clear(),
            Choice::Auto => {}
            Choice::Required if offer.callable.is_empty() => {
                return Err(choice.error("asks for a function that is not in `tools`"));
            }
            Choice::Required => offer.is_required = true,
        }
        Ok(offer)
    }

    fn add(&mut self, tool: &Field) -> Read<()> {
        if let Some(kind) = tool.object()?.get("type").text()?.filter(|&kind| kind != "function") {
            return Err(tool
                .error(format_args!("has the type `{kind:.40}`, which is not supported; offer functions")));
        }
        let mut function =
            if tool.value["function"].is_null() { tool.clone() } else { tool.get("function") }.value.clone();
        if let Some(members) = function.as_object_mut() {
            members.retain(|key, member| key != "type" && !member.is_null());
        }
        check_size(tool, &function["parameters"])?;
        let complaint = "needs a `name` without angle brackets, and `parameters` must be an object";
        self.callable.push(Tool::new(&function).ok_or_else(|| tool.error(complaint))?);
        self.definitions.push(json!({ "type": "function", "function": function }));
        Ok(())
    }

    fn choose(&mut self, choice: &Field) -> Read<Choice> {
        let name = choice.value["function"]["name"].as_str().or(choice.value["name"].as_str());
        match (name, choice.value.as_str().or(choice.value["type"].as_str())) {
            (Some(name), _) => {
                self.callable.retain(|tool| tool.name == name);
                self.is_single = true;
                Ok(Choice::Required)
            }
            (_, Some("none")) => Ok(Choice::None),
            (_, Some("required" | "any")) => Ok(Choice::Required),
            (_, word) if word == Some("auto") || choice.value.is_null() => Ok(Choice::Auto),
            _ => Err(choice.error("must be none, auto or required, or name a function")),
        }
    }

    pub fn constraint(&self, body: &Field, model: &Model, reasoning: Reasoning) -> Read<Option<Constraint>> {
        let format = body.get("response_format");
        let answer = answer_schema(&format)?;
        // Tools that may not be called stay in the prompt, so that it stays in the cache.
        let forbids_calls = self.callable.is_empty() && !self.definitions.is_empty();
        if answer.is_none()
            && !self.is_required
            && !forbids_calls
            && !self.callable.iter().any(|tool| tool.is_strict)
        {
            return Ok(None);
        }
        let dialect =
            model.prompter().ok().and_then(|prompter| prompter.dialect).filter(|_| !self.callable.is_empty());
        let calls = dialect.map(|dialect| Calls {
            dialect,
            tools: &self.callable,
            is_required: self.is_required,
            is_single: self.is_single,
        });
        let shape = Shape { is_reasoning: reasoning == Reasoning::Open, answer: answer.as_ref(), calls };
        let culprit = if answer.is_some() && !self.is_required { format } else { body.get("tools") };
        let constraint = model.grammars().and_then(|grammars| Ok(grammars.constraint(&shape)?));
        constraint.map(Some).map_err(|error| culprit.error(format_args!("is refused: {error}")))
    }

    pub fn parser(self, model: &Model, reasoning: Reasoning) -> Parser {
        let dialect = model.prompter().ok().and_then(|prompter| prompter.dialect);
        Parser::new(reasoning, dialect.filter(|_| !self.callable.is_empty()), self.callable)
    }
}

fn answer_schema(format: &Field) -> Read<Option<Value>> {
    let holder = if format.object()?.value["json_schema"].is_null() {
        format.clone()
    } else {
        format.get("json_schema")
    };
    let schema = holder.object()?.get("schema");
    check_size(&schema, schema.object()?.value)?;
    match (format.get("type").text()?, schema.value) {
        (None, Value::Null) | (Some("text"), _) => Ok(None),
        (Some("json_object"), Value::Null) => Ok(Some(json!({ "type": "object" }))),
        (Some("json_schema"), Value::Null) => Err(schema.error("is missing")),
        (None | Some("json_object" | "json_schema"), schema) => Ok(Some(schema.clone())),
        _ => Err(format.get("type").error("must be text, json_object or json_schema")),
    }
}

fn check_size(field: &Field, schema: &Value) -> Read<()> {
    let (mut open, mut values, mut widest) = (vec![schema], 0, 0);
    while let Some(value) = open.pop() {
        open.extend(value.as_array().into_iter().flatten());
        open.extend(value.as_object().into_iter().flat_map(Map::values));
        (values, widest) = (values + 1, widest.max(value["properties"].as_object().map_or(0, Map::len)));
    }
    if values > MAX_SCHEMA_VALUES || widest > MAX_PROPERTIES || schema.to_string().len() > MAX_SCHEMA_BYTES {
        let most = format!(
            "{}, {MAX_SCHEMA_VALUES} JSON values and {MAX_PROPERTIES} properties in an object",
            human_bytes(MAX_SCHEMA_BYTES)
        );
        return Err(field.error(format_args!("is too large: a schema may have {most}; shorten it")));
    }
    Ok(())
}
