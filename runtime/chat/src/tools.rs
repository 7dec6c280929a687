//! The functions that a model may call, and what their JSON Schemas say about each parameter.

use serde_json::{Value, json};

/// More alternatives than this are not followed, which also ends a cycle of references.
const MAX_VISITS: usize = 256;

#[derive(Clone)]
pub struct Tool {
    pub name: String,
    pub parameters: Value,
    pub is_strict: bool,
    /// A chat template gets this. It keeps every member of the function, in the client's order.
    pub definition: Value,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Null,
    Boolean,
    Number,
    String,
    Array,
    Object,
}

impl Kind {
    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(_) => Self::Boolean,
            Value::Number(_) => Self::Number,
            Value::String(_) => Self::String,
            Value::Array(_) => Self::Array,
            Value::Object(_) => Self::Object,
        }
    }

    /// Reads a type's name. Tools that were described from Python code often use Python's names.
    fn named(name: &Value) -> Option<Self> {
        Some(match name.as_str()?.to_ascii_lowercase().as_str() {
            "null" => Self::Null,
            "boolean" | "bool" => Self::Boolean,
            "number" | "integer" | "int" | "float" => Self::Number,
            "string" | "str" => Self::String,
            "array" | "list" | "tuple" => Self::Array,
            "object" | "dict" => Self::Object,
            _ => return None,
        })
    }

    /// The kinds that a schema allows by itself. The list is empty if it does not say.
    pub fn allowed_by(schema: &Value) -> Vec<Self> {
        let mut kinds: Vec<Self> = match (&schema["type"], choices(schema)) {
            (Value::Array(names), _) => names.iter().filter_map(Self::named).collect(),
            (name @ Value::String(_), _) => Self::named(name).into_iter().collect(),
            (_, Some(choices)) => choices.iter().map(Self::of).collect(),
            _ if schema.get("properties").is_some() => vec![Self::Object],
            _ if schema.get("items").is_some() => vec![Self::Array],
            _ => vec![],
        };
        if schema["nullable"] == true && !kinds.is_empty() {
            kinds.push(Self::Null);
        }
        kinds
    }
}

/// The values of `enum` or `const`.
pub fn choices(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}

impl Tool {
    /// Reads an object with a `name`, and optionally `description`, `parameters` and `strict`.
    pub fn new(function: &Value) -> Option<Self> {
        let parameters = match &function["parameters"] {
            Value::Null => json!({ "type": "object", "properties": {}, "additionalProperties": false }),
            schema => schema.as_object()?.clone().into(),
        };
        let name = function["name"].as_str().filter(|name| is_name(name))?.into();
        let definition = json!({ "type": "function", "function": function });
        Some(Self { name, parameters, is_strict: function["strict"] == true, definition })
    }

    /// The schemas with a type of their own that `schema` refers to or combines.
    pub fn alternatives<'a>(&'a self, schema: &'a Value) -> Vec<&'a Value> {
        let mut open = vec![schema];
        let mut found = vec![];
        for _ in 0..MAX_VISITS {
            let Some(schema) = open.pop() else { break };
            if !Kind::allowed_by(schema).is_empty() {
                found.push(schema);
                continue;
            }
            let pointer = schema["$ref"].as_str().and_then(|uri| uri.strip_prefix('#'));
            open.extend(pointer.and_then(|pointer| self.parameters.pointer(pointer)));
            let lists = ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|key| schema[key].as_array());
            open.extend(lists.flat_map(|list| list.iter().take(MAX_VISITS).rev()));
        }
        found
    }

    /// What a parameter may be. One that the schema does not know is a string.
    pub fn kinds_of(&self, parameter: &str) -> Vec<Kind> {
        let objects = self.alternatives(&self.parameters);
        let named = objects.iter().find_map(|object| object["properties"].get(parameter));
        match named.or(self.parameters.get("additionalProperties").filter(|schema| **schema != false)) {
            Some(schema) => self.alternatives(schema).into_iter().flat_map(Kind::allowed_by).collect(),
            None => vec![Kind::String],
        }
    }
}

/// Whether a call's markup can hold this name.
pub fn is_name(name: &str) -> bool {
    !name.is_empty() && !name.contains(['<', '>', '\n'])
}
