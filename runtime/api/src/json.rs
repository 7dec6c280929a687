//! Parses JSON as clients write it, within limits that bound its memory.

use serde_json::Value;

use crate::error::ApiError;

/// A value of two bytes takes hundreds by the time that a template has it, so a body's size alone bounds too little.
const MAX_VALUES: usize = 200_000;
/// Some clients encode a call's arguments as a string more than once.
const MAX_ENCODINGS: usize = 4;

/// A body that lists tokens may have `token_ids` further values.
pub fn parse_body(bytes: &[u8], token_ids: usize) -> Result<Value, ApiError> {
    let most = MAX_VALUES + token_ids;
    let too_many = || {
        ApiError::invalid(format_args!(
            "a body may have {most} JSON values, with those in its calls' `arguments`; send less"
        ))
    };
    let mut room = most.checked_sub(count_values(bytes)).ok_or_else(too_many)?;
    let body = parse(bytes).map_err(|error| {
        ApiError::invalid(format_args!("the body must be JSON in UTF-8, nested less than 128 deep: {error}"))
    })?;
    if !body.is_object() {
        return Err(ApiError::invalid("the body must be a JSON object"));
    }
    for arguments in encoded_arguments(&body) {
        for text in encodings(arguments) {
            room = room.checked_sub(count_values(text.as_bytes())).ok_or_else(too_many)?;
        }
    }
    Ok(body)
}

/// What a call's arguments are, once they are no string of JSON any more.
pub fn decoded(arguments: &Value) -> Value {
    match encodings(arguments).last() {
        Some(text) => parse(text.as_bytes()).unwrap_or(text.into()),
        None => arguments.clone(),
    }
}

/// The text of a string, and then that of each string that it spells in turn.
fn encodings(value: &Value) -> impl Iterator<Item = String> {
    let inner = |text: &String| {
        if !text.trim_start().starts_with('"') {
            return None;
        }
        match parse(text.as_bytes()) {
            Ok(Value::String(spelt)) => Some(spelt),
            _ => None,
        }
    };
    std::iter::successors(value.as_str().map(String::from), inner).take(MAX_ENCODINGS)
}

/// Each protocol's calls have their arguments under one of two keys, at some depth.
fn encoded_arguments(body: &Value) -> Vec<&Value> {
    let mut found = vec![];
    let mut open = vec![body];
    while let Some(value) = open.pop() {
        let input = Some(&value["input"]).filter(|_| value["type"] == "tool_use");
        found.extend(input.into_iter().chain([&value["arguments"]]).filter(|sent| sent.is_string()));
        open.extend(value.as_array().into_iter().flatten());
        open.extend(value.as_object().into_iter().flat_map(|members| members.values()));
    }
    found
}

/// Counts without parsing: each value but the first follows a comma or an opening bracket. An empty list or
/// object counts twice.
fn count_values(json: &[u8]) -> usize {
    let mut count = 1;
    let mut is_in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match (byte, is_in_string) {
            (b'"', _) => is_in_string = !is_in_string,
            (b'\\', true) => _ = bytes.next(),
            (b',' | b'[' | b'{', false) => count += 1,
            _ => {}
        }
    }
    count
}

/// serde_json refuses more than 128 levels.
fn parse(bytes: &[u8]) -> serde_json::Result<Value> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    serde_json::from_slice(bytes).or_else(|_| serde_json::from_slice(&without_lone_surrogates(bytes)))
}

/// Replaces halves of surrogate pairs. JavaScript writes those where it has cut a string inside a character.
fn without_lone_surrogates(bytes: &[u8]) -> Vec<u8> {
    const ESCAPE: usize = r"\ud800".len();
    let unit = |at: usize| {
        let digits = bytes.get(at..at + ESCAPE)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut mended = bytes.to_vec();
    let mut at = 0;
    while at < bytes.len() {
        at += match unit(at) {
            Some(0xd800..0xdc00) if matches!(unit(at + ESCAPE), Some(0xdc00..0xe000)) => 2 * ESCAPE,
            Some(0xd800..0xe000) => {
                mended[at..at + ESCAPE].copy_from_slice(br"\ufffd");
                ESCAPE
            }
            _ if bytes[at] == b'\\' => 2,
            _ => 1,
        };
    }
    mended
}
