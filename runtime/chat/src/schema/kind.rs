//! The six kinds of JSON value.

use serde_json::Value;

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
    pub const ALL: [Self; 6] =
        [Self::Null, Self::Boolean, Self::Number, Self::String, Self::Array, Self::Object];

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

    /// The name that `type` has for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Boolean => "boolean",
            Self::Number => "number",
            Self::String => "string",
            Self::Array => "array",
            Self::Object => "object",
        }
    }

    /// Whether a cleaned schema's `type` allows some value of this kind.
    pub(super) fn is_allowed_by(self, schema: &Value) -> bool {
        let is_own = |name: &Value| name == self.name() || (self == Self::Number && name == "integer");
        schema["type"].as_array().is_none_or(|names| names.iter().any(is_own))
    }
}

/// The name of a type as JSON Schema has it. Tools that were described from Python code often use Python's.
pub(super) fn type_name(sent: &Value) -> Option<&'static str> {
    Some(match sent.as_str()?.to_ascii_lowercase().as_str() {
        "null" | "none" => "null",
        "boolean" | "bool" => "boolean",
        "integer" | "int" => "integer",
        "number" | "float" => "number",
        "string" | "str" => "string",
        "array" | "list" | "tuple" => "array",
        "object" | "dict" => "object",
        _ => return None,
    })
}
