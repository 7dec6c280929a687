//! The grammar of a value in Qwen's XML, with its closing tag. A string is bare text, and anything else is JSON.

use serde_json::{Value, json};

use super::rules::{Rules, literal};
use crate::schema::{Case, Kind, Reader, pattern};
use crate::tools::{Tool, kinds_of};

const CLOSING_TAG: &str = "</parameter>";
const END_VALUE: &str = "\n</parameter>\n";

/// There is no grammar if no value fits all of `schemas`.
pub fn value<'a>(
    tool: &Tool,
    reader: &Reader<'a>,
    schemas: &[&'a Value],
    rules: &mut Rules,
) -> Option<String> {
    let kinds = kinds_of(reader, schemas);
    let words = [Value::Null, true.into(), false.into()];
    let mut spellings = vec![];
    let mut ways = vec![];
    for case in reader.cases(schemas) {
        if rules.is_full() || reader.work.is_spent() {
            break;
        }
        for value in case.choices().unwrap_or(&words) {
            let spelling = match value {
                Value::String(text) if !text.contains(CLOSING_TAG) => text.clone(),
                Value::Null | Value::Bool(_) => value.to_string(),
                _ => continue,
            };
            if kinds.contains(&Kind::of(value)) && reader.fits_case(&case, value) {
                rules.work.count(spelling.len());
                spellings.push(literal(&(spelling + END_VALUE)));
            }
        }
        if case.choices().is_none() && case.kinds().contains(&Kind::String) && !rules.is_full() {
            ways.extend(text(&case, rules));
        }
    }
    // Each is one lexeme with its tag, so that the lexer can follow it beside free text.
    if !spellings.is_empty() {
        ways.push(rules.terminal(&spellings.join(" | ")));
    }

    let others = [Kind::Number, Kind::Array, Kind::Object].into_iter().filter(|kind| kinds.contains(kind));
    let names: Vec<&str> = others.map(Kind::name).collect();
    if !names.is_empty() {
        let of_these_kinds = json!({ "type": names });
        let json =
            rules.json(tool.parameters.standalone(&[schemas, &[&of_these_kinds]].concat()), tool.is_strict);
        ways.push(format!("{json} {}", literal(END_VALUE)));
    }
    (!ways.is_empty()).then(|| rules.rule("", &ways.join(" | ")))
}

pub fn any_text(rules: &mut Rules) -> String {
    text(&Case::default(), rules).expect("a case without keywords allows text")
}

/// A string must end where the parser of replies will end it, and the parser does not need the newline.
fn text(case: &Case, rules: &mut Rules) -> Option<String> {
    const ENDS_IN_NEWLINE: &str = r"/(?s:.*)\n/";
    const HAS_CLOSING_TAG: &str = r"/(?s:.*<\/parameter>([\s<].*)?)/";
    let least = case.least("minLength");
    let most = case.most("maxLength");
    let given = case.each("pattern").filter_map(Value::as_str).map(String::from);
    let of_formats = case.each("format").filter_map(Value::as_str).filter_map(pattern::of_format);
    let mut conditions: Vec<String> = given.chain(of_formats).map(|own| rules.pattern(&own)).collect();
    let body = match most {
        Some(most) if most < least => return None,
        // The lexer cannot intersect with a long counted repeat, so this forbids a tag from starting early instead.
        Some(most) if conditions.is_empty() => match least {
            0 => format!(r"/(?s:.{{0,{most}}})\n?/"),
            1 if most > 1 => format!(r"/(?s:[^<\n].?|<[^\/])(?s:.{{0,{}}})\n?/", most - 2),
            _ => format!(r"/[^<]{{{}}}[^<\n](?s:.{{0,{}}})\n?/", least - 1, most - least),
        },
        _ => {
            let most = most.map_or(String::new(), |most| most.to_string());
            conditions.push(format!("/(?s:.{{{least},{most}}})/"));
            let text = rules.terminal(&conditions.join(" & "));
            format!(r#"({text} "\n" | {text} & ~{ENDS_IN_NEWLINE}) & ~{HAS_CLOSING_TAG}"#)
        }
    };
    Some(rules.until(&body, END_VALUE.trim_start()))
}
