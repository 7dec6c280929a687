//! The model knows only plain functions. Tools in namespaces and custom tools become those, and their calls go back.

use std::collections::HashMap;

use eitri_chat::tools::Tool;
use serde_json::{Value, json};

use crate::fields::{Field, Read};
use crate::read::tools::{self, MAX_TOOLS};

/// The one parameter of the function that stands for a custom tool.
pub const CUSTOM_INPUT: &str = "input";
/// Each of a namespace's tools gets a copy of its name.
const MAX_NAMESPACE_BYTES: usize = 1024;

/// A tool as the client knows it.
#[derive(Clone)]
pub struct Origin {
    pub name: String,
    pub namespace: Option<String>,
    /// Whether it takes raw text, and not JSON.
    pub is_custom: bool,
}

pub struct Toolbox {
    /// The keys are the names that the model knows.
    origins: HashMap<String, Origin>,
}

impl Toolbox {
    /// Hosted tools, such as `web_search`, are left out, since nothing here could run them.
    pub fn read(field: &Field) -> Read<(Self, Vec<Tool>)> {
        let mut sent = vec![];
        for tool in field.items()? {
            if tool.object()?.value["type"] == "namespace" {
                let namespace = tool.get("name").required_text()?;
                if namespace.len() > MAX_NAMESPACE_BYTES {
                    return Err(tool.get("name").error(format_args!("may have {MAX_NAMESPACE_BYTES} bytes")));
                }
                sent.extend(tool.get("tools").items()?.map(|inner| (inner, Some(namespace))));
            } else {
                sent.push((tool, None));
            }
        }
        sent.retain(|(tool, _)| matches!(tool.value["type"].as_str(), None | Some("function" | "custom")));
        // One too many is enough for the refusal.
        sent.truncate(MAX_TOOLS + 1);

        let mut origins = HashMap::new();
        let read_one = |(tool, namespace): &(Field, Option<&str>)| {
            let name = tool.get("name").required_text()?;
            // A client's instructions use the bare names, so only a clash is worth a longer one.
            let clashes = sent.iter().filter(|(other, _)| other.value["name"] == name).count() > 1;
            let flat_name = match namespace {
                Some(namespace) if clashes => qualified(namespace, name),
                _ => name.into(),
            };
            let is_custom = tool.value["type"] == "custom";
            let function = function(tool.value, &flat_name, is_custom);
            origins.insert(
                flat_name,
                Origin { name: name.into(), namespace: namespace.map(String::from), is_custom },
            );
            tools::function(tool, function)
        };
        let offered = tools::all_within_limits(field, sent.iter().map(read_one))?;
        Ok((Self { origins }, offered))
    }

    /// The name that the model knows, for an object with a `name` and any `namespace`.
    pub fn flat_name(&self, named: &Value) -> Option<String> {
        let name = named["name"].as_str()?;
        let longer = named["namespace"].as_str().map(|namespace| qualified(namespace, name));
        Some(longer.filter(|longer| self.origins.contains_key(longer)).unwrap_or(name.into()))
    }

    /// A function that the model made up goes to the client as it is.
    pub fn origin(&self, flat_name: &str) -> Origin {
        let unknown = || Origin { name: flat_name.into(), namespace: None, is_custom: false };
        self.origins.get(flat_name).cloned().unwrap_or_else(unknown)
    }
}

fn qualified(namespace: &str, name: &str) -> String {
    format!("{namespace}.{name}")
}

fn function(tool: &Value, name: &str, is_custom: bool) -> Value {
    if !is_custom {
        return tools::in_usual_order(
            &name.into(),
            &tool["description"],
            &tool["parameters"],
            &tool["strict"],
        );
    }
    let mut input = json!({ "type": "string" });
    let format = &tool["format"];
    if let (Some(syntax), Some(definition)) = (format["syntax"].as_str(), format["definition"].as_str()) {
        input["description"] = format!("Raw text that follows this {syntax} grammar:\n{definition}").into();
    }
    let parameters =
        json!({ "type": "object", "properties": { CUSTOM_INPUT: input }, "required": [CUSTOM_INPUT] });
    tools::in_usual_order(&name.into(), &tool["description"], &parameters, &Value::Null)
}
