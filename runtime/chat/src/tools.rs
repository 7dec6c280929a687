//! The functions that a model may call.

use serde_json::{Value, json};

use crate::schema::{Case, Kind, Reader, Schema};

#[derive(Clone)]
pub struct Tool {
    pub name: String,
    pub parameters: Schema,
    /// Whether its calls must validate against the schema that the client sent.
    pub is_strict: bool,
    /// A chat template gets this. It keeps every member of the function, in the client's order.
    pub definition: Value,
}

impl Tool {
    /// Reads an object with a `name`, and optionally `description`, `parameters` and `strict`.
    pub fn new(function: &Value) -> Option<Self> {
        let no_parameters = json!({ "properties": {}, "additionalProperties": false });
        let schema = match &function["parameters"] {
            Value::Null => &no_parameters,
            schema @ Value::Object(_) => schema,
            _ => return None,
        };
        let is_strict = function["strict"] == true;
        Some(Self {
            name: function["name"].as_str().filter(|name| is_name(name))?.into(),
            parameters: if is_strict { Schema::exact(schema) } else { Schema::as_intended(schema) },
            is_strict,
            definition: json!({ "type": "function", "function": function }),
        })
    }

    /// The ways to call it. A union at the root of its schema makes several.
    pub fn signatures<'a>(&'a self, reader: &Reader<'a>) -> Vec<Case<'a>> {
        let mut cases = reader.cases(&[self.parameters.root()]);
        cases.retain(|case| case.allows(Kind::Object));
        cases
    }
}

/// What bare text may stand for, given the schemas of its parameter. One that none describes is a string.
pub(crate) fn kinds_of<'a>(reader: &Reader<'a>, schemas: &[&'a Value]) -> Vec<Kind> {
    let allowed: Vec<Kind> = reader.cases(schemas).iter().flat_map(Case::kinds).collect();
    if schemas.is_empty() || allowed.is_empty() {
        return vec![Kind::String];
    }
    Kind::ALL.into_iter().filter(|kind| allowed.contains(kind)).collect()
}

/// Whether a call's markup can hold this name.
pub fn is_name(name: &str) -> bool {
    !name.is_empty() && !name.contains(['<', '>', '\n'])
}
