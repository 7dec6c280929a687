//! Reads the tools that a request offers, and the shape that it demands of the reply.

use eitri_chat::tools::Tool;
use eitri_ir::human_bytes;
use serde_json::{Map, Value, json};

use crate::fields::{Field, Read};
use crate::turn::{AnswerSchema, ToolChoice, ToolConfig};

pub const MAX_TOOLS: usize = 1024;
/// This is about a second of reading schemas.
const MAX_STEPS_OF_TOOLS: usize = 1_000_000;
const MAX_SCHEMA_BYTES: usize = 256 << 10;
const MAX_SCHEMA_VALUES: usize = 8192;
const MAX_PROPERTIES: usize = 1024;

/// Finds the name that the model knows, in an object that names a tool.
type Naming<'a> = &'a dyn Fn(&Value) -> Option<String>;

/// Adds the request's choice to the tools that a protocol has read.
pub fn config(body: &Field, tools: impl Iterator<Item = Read<Tool>>) -> Read<ToolConfig> {
    config_naming(body, tools, &|named| {
        Some(named["function"]["name"].as_str().or(named["name"].as_str())?.into())
    })
}

pub fn config_naming(
    body: &Field,
    tools: impl Iterator<Item = Read<Tool>>,
    naming: Naming,
) -> Read<ToolConfig> {
    let offered = all_within_limits(&body.get("tools"), tools)?;
    let field = body.get("tool_choice");
    let is_single = body.get("parallel_tool_calls").flag()? == Some(false)
        || field.get("disable_parallel_tool_use").is_set()?;
    let mut config = ToolConfig { offered, is_single, ..ToolConfig::default() };
    if let Some(name) = naming(field.value) {
        config = ToolConfig {
            choice: ToolChoice::Required,
            allowed: Some([name].into()),
            is_single: true,
            ..config
        };
    } else if field.value["type"] == "allowed_tools" {
        // Chat completions have one more object around these.
        let list =
            if field.value["allowed_tools"].is_null() { field.clone() } else { field.get("allowed_tools") };
        config.choice = choice(&list.get("mode"))?;
        config.allowed =
            Some(list.get("tools").items()?.take(MAX_TOOLS).filter_map(|tool| naming(tool.value)).collect());
    } else {
        config.choice = choice(&field)?;
    }
    if config.choice == ToolChoice::Required && config.callable().next().is_none() {
        return Err(field.error("asks for a function that is not in `tools`"));
    }
    Ok(config)
}

/// It reads no tool beyond the one that passes a limit.
pub fn all_within_limits(field: &Field, tools: impl Iterator<Item = Read<Tool>>) -> Read<Vec<Tool>> {
    let mut offered = vec![];
    let mut steps = 0;
    for tool in tools {
        let tool = tool?;
        steps += tool.parameters.steps;
        offered.push(tool);
        if offered.len() > MAX_TOOLS {
            return Err(field.error(format_args!("may have {MAX_TOOLS} tools; offer fewer")));
        }
        if steps > MAX_STEPS_OF_TOOLS {
            return Err(field.error(
                "has schemas whose patterns, references and unions take too much work; simplify them",
            ));
        }
    }
    Ok(offered)
}

fn choice(field: &Field) -> Read<ToolChoice> {
    match field.value.as_str().or(field.value["type"].as_str()) {
        Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("required" | "any") => Ok(ToolChoice::Required),
        None if field.value.is_null() => Ok(ToolChoice::Auto),
        _ => Err(field.error("must be none, auto or required, or name a function")),
    }
}

/// A function with its members in the order that clients of chat completions write, so that the prompt is the same.
pub fn in_usual_order(name: &Value, description: &Value, parameters: &Value, strict: &Value) -> Value {
    json!({ "name": name, "description": description, "parameters": parameters, "strict": strict })
}

/// Members that say nothing stay out of the prompt, since some protocols demand them and others do not.
pub fn function(field: &Field, mut function: Value) -> Read<Tool> {
    if let Some(members) = function.as_object_mut() {
        members.retain(|key, member| {
            key != "type" && !member.is_null() && !(key == "strict" && *member == false)
        });
    }
    check_size(field, &function["parameters"])?;
    let complaint = "needs a `name` without angle brackets, and its schema must be an object";
    Tool::new(&function).ok_or_else(|| field.error(complaint))
}

pub fn answer_schema(format: &Field) -> Read<Option<AnswerSchema>> {
    let holder = if format.object()?.value["json_schema"].is_null() {
        format.clone()
    } else {
        format.get("json_schema")
    };
    let schema = holder.object()?.get("schema");
    check_size(&schema, schema.object()?.value)?;
    let schema = match (format.get("type").text()?, schema.value) {
        (None, Value::Null) | (Some("text"), _) => return Ok(None),
        (Some("json_object"), Value::Null) => json!({ "type": "object" }),
        (Some("json_schema"), Value::Null) => return Err(schema.error("is missing")),
        (None | Some("json_object" | "json_schema"), schema) => schema.clone(),
        _ => return Err(format.get("type").error("must be text, json_object or json_schema")),
    };
    Ok(Some(AnswerSchema { schema, is_strict: holder.get("strict").is_set()?, field: format.path.clone() }))
}

fn check_size(field: &Field, schema: &Value) -> Read<()> {
    let mut open = vec![schema];
    let mut values = 0;
    let mut widest = 0;
    while let Some(value) = open.pop() {
        open.extend(value.as_array().into_iter().flatten());
        open.extend(value.as_object().into_iter().flat_map(Map::values));
        values += 1;
        widest = widest.max(value["properties"].as_object().map_or(0, Map::len));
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
