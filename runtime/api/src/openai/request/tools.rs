//! Reads the tools that a request offers, and the shape that it demands of the reply.

use eitri_chat::tools::Tool;
use eitri_ir::human_bytes;
use serde_json::{Map, Value, json};

use crate::fields::{Field, Read};
use crate::turn::{ToolChoice, ToolConfig};

const MAX_TOOLS: usize = 1024;
const MAX_SCHEMA_BYTES: usize = 256 << 10;
const MAX_SCHEMA_VALUES: usize = 8192;
const MAX_PROPERTIES: usize = 1024;

pub fn tool_config(body: &Field) -> Read<ToolConfig> {
    let tools = body.get("tools");
    let mut offered = vec![];
    for field in tools.items()? {
        if offered.len() == MAX_TOOLS {
            return Err(tools.error(format_args!("may have {MAX_TOOLS} tools; offer fewer")));
        }
        offered.push(tool(&field)?);
    }
    let forbids_parallel_calls = body.get("parallel_tool_calls").flag()? == Some(false);
    let choice_field = body.get("tool_choice");
    let choice = tool_choice(&choice_field)?;
    let is_single = forbids_parallel_calls || matches!(choice, ToolChoice::Named(_));
    let config = ToolConfig { offered, choice, is_single };
    if config.requires_a_call() && config.callable().next().is_none() {
        return Err(choice_field.error("asks for a function that is not in `tools`"));
    }
    Ok(config)
}

fn tool(field: &Field) -> Read<Tool> {
    if let Some(kind) = field.object()?.get("type").text()?.filter(|&kind| kind != "function") {
        return Err(
            field.error(format_args!("has the type `{kind:.40}`, which is not supported; offer functions"))
        );
    }
    // Some clients put the function's members beside `type`.
    let nested = &field.value["function"];
    let mut function = if nested.is_null() { field.value.clone() } else { nested.clone() };
    if let Some(members) = function.as_object_mut() {
        members.retain(|key, member| key != "type" && !member.is_null());
    }
    check_size(field, &function["parameters"])?;
    let complaint = "needs a `name` without angle brackets, and `parameters` must be an object";
    Tool::new(&function).ok_or_else(|| field.error(complaint))
}

fn tool_choice(field: &Field) -> Read<ToolChoice> {
    let value = field.value;
    if let Some(name) = value["function"]["name"].as_str().or(value["name"].as_str()) {
        return Ok(ToolChoice::Named(name.into()));
    }
    match value.as_str().or(value["type"].as_str()) {
        Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("required" | "any") => Ok(ToolChoice::Required),
        None if value.is_null() => Ok(ToolChoice::Auto),
        _ => Err(field.error("must be none, auto or required, or name a function")),
    }
}

pub fn answer_schema(format: &Field) -> Read<Option<Value>> {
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
