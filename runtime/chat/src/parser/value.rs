//! Gives the text of a parameter the type that its schema asks for.

use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use crate::schema::{Case, Kind, Reader};
use crate::tools::{Tool, kinds_of};

const NULLS: [&str; 2] = ["null", "None"];
const BYTES_PER_STEP: usize = 256;

/// A parameter's key, with its value as bare text or as JSON.
pub type Member = (String, String);

/// What a parameter may be, if that does not depend on the call's other parameters.
pub fn kinds(tool: Option<&Tool>, key: &str) -> Option<Vec<Kind>> {
    let Some(tool) = tool else { return Some(vec![Kind::String]) };
    let reader = tool.parameters.reader();
    match &tool.signatures(&reader)[..] {
        [] => Some(vec![Kind::String]),
        [only] => Some(kinds_of(&reader, &only.member(key, &reader))),
        _ => None,
    }
}

/// Whether a value with this start is a string, however it goes on.
pub fn stays_a_string(start: &str, kinds: &[Kind]) -> bool {
    let rules_out = |kind: &Kind| match kind {
        Kind::String => true,
        Kind::Null => !NULLS.iter().any(|null| null.starts_with(start)),
        _ => false,
    };
    kinds.contains(&Kind::String) && kinds.iter().all(rules_out)
}

/// Reads texts as JSON, by the signature that they fit, or else by the one that knows most of their keys.
pub fn read<'a>(tool: &'a Tool, texts: &[Member]) -> Vec<Member> {
    // The choice of a signature has one bound on its work, however many there are.
    let reader = tool.parameters.reader();
    let merit = |signature: &&Case<'a>| {
        if reader.work.is_spent() {
            return (false, 0);
        }
        let read = read_as(signature, texts, &reader);
        let parsed = read.into_iter().filter_map(|(key, json)| Some((key, json.parse().ok()?)));
        let fits = reader.fits_case(signature, &parsed.collect::<Map<_, _>>().into());
        let known = signature.keys();
        let text_bytes: usize = texts.iter().map(|(_, text)| text.len()).sum();
        reader.work.count(known.len() + text_bytes / BYTES_PER_STEP);
        (fits, texts.iter().filter(|(key, _)| known.contains(&key.as_str())).count())
    };
    let signatures = tool.signatures(&reader);
    let best = signatures.iter().rev().max_by_key(merit).cloned().unwrap_or_default();
    read_as(&best, texts, &tool.parameters.reader())
}

fn read_as<'a>(signature: &Case<'a>, texts: &[Member], reader: &Reader<'a>) -> Vec<Member> {
    let read_one =
        |(key, text): &Member| Some((key.clone(), to_json(reader, &signature.member(key, reader), text)?));
    texts.iter().filter_map(read_one).collect()
}

/// An empty value that cannot be a string is left out. One that fits no kind goes as a string, for
/// the tool to refuse. JSON keeps its spelling, and so a number all its digits.
fn to_json<'a>(reader: &Reader<'a>, schemas: &[&'a Value], text: &str) -> Option<String> {
    let kinds = kinds_of(reader, schemas);
    let trimmed = text.trim();
    let may_be_string = kinds.contains(&Kind::String);
    if trimmed.is_empty() && !may_be_string {
        return None;
    }
    let has_a_kind = |json: &String| match kind_of(json) {
        None => false,
        Some(_) if !may_be_string => true,
        Some(Kind::String) => false,
        Some(Kind::Null) if !NULLS.contains(&text) => false,
        Some(kind) => kinds.contains(&kind),
    };
    let as_string = Value::from(text);
    let fits_only_as_a_string = |json: &String| {
        !json.parse().is_ok_and(|value| reader.fits(schemas, &value)) && reader.fits(schemas, &as_string)
    };
    let spellings = [Some(trimmed.into()), from_python(trimmed).filter(|_| kinds != Kind::ALL)];
    let typed = spellings.into_iter().flatten().find(has_a_kind);
    Some(
        typed.filter(|json| !(may_be_string && fits_only_as_a_string(json))).unwrap_or(as_string.to_string()),
    )
}

/// A grammar allows a number such as 1e999, which is JSON although no `Value` can hold it.
pub fn is_json(text: &str) -> bool {
    match text.parse::<Value>() {
        Ok(_) => true,
        Err(error) => {
            error.to_string().starts_with("number out of range")
                && serde_json::from_str::<IgnoredAny>(text).is_ok()
        }
    }
}

fn kind_of(json: &str) -> Option<Kind> {
    if !is_json(json) {
        return None;
    }
    Some(match json.trim_start().as_bytes()[0] {
        b'n' => Kind::Null,
        b't' | b'f' => Kind::Boolean,
        b'"' => Kind::String,
        b'[' => Kind::Array,
        b'{' => Kind::Object,
        _ => Kind::Number,
    })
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
