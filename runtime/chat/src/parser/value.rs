//! Gives the text of a parameter the type that its schema asks for.

use serde_json::Value;

use crate::tools::Kind;

const NULLS: [&str; 2] = ["null", "None"];

/// Whether a value with this start is a string, however it goes on.
pub fn stays_a_string(start: &str, kinds: &[Kind]) -> bool {
    let rules_out = |kind: &Kind| match kind {
        Kind::String => true,
        Kind::Null => !NULLS.iter().any(|null| null.starts_with(start)),
        _ => false,
    };
    kinds.contains(&Kind::String) && kinds.iter().all(rules_out)
}

/// An empty value that cannot be a string is left out. One that fits no kind goes as a string, for
/// the tool to refuse. JSON keeps its spelling, and so a number all its digits.
pub fn to_json(text: &str, kinds: &[Kind]) -> Option<String> {
    let trimmed = text.trim();
    let may_be_string = kinds.is_empty() || kinds.contains(&Kind::String);
    if trimmed.is_empty() && !may_be_string {
        return None;
    }
    let fits = |json: &String| {
        serde_json::from_str(json).is_ok_and(|value: Value| match Kind::of(&value) {
            Kind::String => !may_be_string,
            Kind::Null if may_be_string && !NULLS.contains(&text) => false,
            kind => kinds.is_empty() || !may_be_string || kinds.contains(&kind),
        })
    };
    let spellings = [Some(trimmed.into()), from_python(trimmed).filter(|_| !kinds.is_empty())];
    spellings.into_iter().flatten().find(fits).or_else(|| Some(Value::from(text).to_string()))
}

/// Respells a Python literal's words, quotes and tuples.
fn from_python(mut text: &str) -> Option<String> {
    const WORDS: [(&str, &str); 5] =
        [("True", "true"), ("False", "false"), ("None", "null"), ("(", "["), (")", "]")];
    let mut json = String::new();
    while let Some(first) = text.chars().next() {
        let mut rest = text[first.len_utf8()..].chars();
        if let Some((word, spelling)) = WORDS.into_iter().find(|(word, _)| text.starts_with(word)) {
            json += spelling;
            rest = text[word.len()..].chars();
        } else if first == '\'' || first == '"' {
            json.push('"');
            loop {
                match rest.next()? {
                    quote if quote == first => break json.push('"'),
                    '"' => json += "\\\"",
                    '\\' => match rest.next()? {
                        '\'' => json.push('\''),
                        escaped => json.extend(['\\', escaped]),
                    },
                    other => json.push(other),
                }
            }
        } else {
            json.push(first);
        }
        text = rest.as_str();
    }
    Some(json)
}
