//! Qwen's calls: `<function=NAME>`, then `<parameter=KEY>`, a value and `</parameter>` on their own
//! lines. It is not XML. Nothing is escaped, so only what follows a closing tag shows that it is one.

use serde_json::Value;

use super::piece::{Piece, Verdict};
use super::scan::{Next, Text};
use super::value::{self, Member};
use crate::markup::END_CALL;
use crate::schema::Kind;
use crate::tools::{Tool, is_name};

pub const FUNCTION: &str = "<function=";
const END_FUNCTION: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const END_PARAMETER: &str = "</parameter>";
/// These tags may follow a value. Models sometimes repeat its closing tag, or skip the function's.
const FOLLOWERS: [&str; 4] = [PARAMETER, END_FUNCTION, END_PARAMETER, END_CALL];

#[derive(Default)]
pub struct Reader {
    /// The reader has come to this byte.
    at: usize,
    name: Option<String>,
    is_announced: bool,
    has_members: bool,
    parameter: Option<Parameter>,
    /// Where a tool has several signatures, only the whole call shows what its texts stand for.
    unread: Vec<Member>,
}

struct Parameter {
    key: String,
    /// This is `None` if it depends on the other parameters.
    kinds: Option<Vec<Kind>>,
    /// Where the part of the value that has not been given out starts.
    start: usize,
    is_streaming: bool,
    /// Whether the value starts on its tag's line.
    is_inline: bool,
}

impl Reader {
    pub(super) fn read(&mut self, text: Text, tools: &[Tool], pieces: &mut Vec<Piece>) -> Option<Verdict> {
        loop {
            let tool = tools.iter().find(|tool| Some(&tool.name) == self.name.as_ref());
            if let Some(parameter) = self.parameter.take() {
                self.read_value(text, tool, parameter, pieces);
                if self.parameter.is_some() {
                    return text.is_all.then_some(Verdict::Malformed(text.text.len()));
                }
            }
            let tags: &[&str] = if self.name.is_some() { &FOLLOWERS } else { &[FUNCTION] };
            let Next::Tag(tag, end) = text.after_space(self.at, tags)? else {
                return Some(Verdict::Malformed(self.at));
            };
            if tag == END_PARAMETER {
                self.at = end;
                continue;
            }
            if tag == END_FUNCTION || tag == END_CALL {
                self.give_unread(tool, pieces);
                self.give(if self.has_members { "}" } else { "{}" }.into(), pieces);
                return Some(Verdict::Complete(if tag == END_CALL { self.at } else { end }));
            }
            let Name::Found { name, end } = name_at(text, end)? else {
                return Some(Verdict::Malformed(self.at));
            };
            if tag == FUNCTION {
                self.name = Some(name);
                self.at = end;
                continue;
            }
            let line_end = if let Next::Tag(_, line_end) = text.at(end, &["\n"])? { line_end } else { end };
            let kinds = value::kinds(tool, &name);
            self.parameter = Some(Parameter {
                key: name,
                kinds,
                start: line_end,
                is_streaming: false,
                is_inline: line_end == end,
            });
            self.at = line_end;
        }
    }

    /// A string is given out as it comes. It puts `parameter` back if the value goes on.
    fn read_value(
        &mut self,
        text: Text,
        tool: Option<&Tool>,
        mut parameter: Parameter,
        pieces: &mut Vec<Piece>,
    ) {
        let is_closed = self.seek_closing_tag(text, parameter.is_inline).is_some();
        let known = &text.text[parameter.start..self.at];
        let known = known.strip_suffix('\n').unwrap_or(known);
        if parameter.is_streaming
            || parameter.kinds.as_ref().is_some_and(|kinds| value::stays_a_string(known, kinds))
        {
            let quoted = Value::from(known).to_string();
            // The opening quote goes out with the key, and the closing one only at the value's end.
            let rest = if is_closed { &quoted[1..] } else { &quoted[1..quoted.len() - 1] };
            if parameter.is_streaming {
                self.give(rest.into(), pieces);
            } else {
                self.give_member(&parameter.key, &format!("\"{rest}"), pieces);
                parameter.is_streaming = true;
            }
            parameter.start += known.len();
        } else if is_closed {
            self.unread.push((parameter.key.clone(), known.into()));
            if parameter.kinds.is_some() {
                self.give_unread(tool, pieces);
            }
        }
        if is_closed { self.at += END_PARAMETER.len() } else { self.parameter = Some(parameter) }
    }

    /// Moves to the tag that closes the value, or as far as it is sure that there is none. In the
    /// middle of a line the tag is data.
    fn seek_closing_tag(&mut self, text: Text, is_inline: bool) -> Option<()> {
        loop {
            self.at = text.find(self.at, &[END_PARAMETER]);
            let Next::Tag(_, end) = text.at(self.at, &[END_PARAMETER])? else { return None };
            let is_set_off = is_inline
                || text.text[..self.at].ends_with('\n')
                || matches!(text.at(end, &["\n"])?, Next::Tag(..));
            if is_set_off && matches!(text.after_space(end, &FOLLOWERS)?, Next::Tag(..)) {
                return Some(());
            }
            self.at = end;
        }
    }

    /// An unknown tool's values are all strings, so none of them waits.
    fn give_unread(&mut self, tool: Option<&Tool>, pieces: &mut Vec<Piece>) {
        let texts = std::mem::take(&mut self.unread);
        for (key, json) in tool.map(|tool| value::read(tool, &texts)).unwrap_or_default() {
            self.give_member(&key, &json, pieces);
        }
    }

    fn give_member(&mut self, key: &str, json: &str, pieces: &mut Vec<Piece>) {
        let before = if self.has_members { ", " } else { "{" };
        self.has_members = true;
        self.give(format!("{before}{}: {json}", Value::from(key)), pieces);
    }

    /// A call is announced only with its first arguments, since a stream cannot take it back.
    fn give(&mut self, arguments: String, pieces: &mut Vec<Piece>) {
        if !self.is_announced
            && let Some(name) = &self.name
        {
            pieces.push(Piece::Call(name.clone()));
            self.is_announced = true;
        }
        if !arguments.is_empty() {
            pieces.push(Piece::Arguments(arguments));
        }
    }
}

enum Name {
    Found { name: String, end: usize },
    Malformed,
}

/// Reads the name in a tag, and finds the tag's end. `None` means that only more text can tell.
fn name_at(text: Text, start: usize) -> Option<Name> {
    let rest = &text.text[start..];
    let Some(len) = rest.find(['<', '>', '\n']) else { return text.is_all.then_some(Name::Malformed) };
    let name = rest[..len].trim();
    if rest[len..].starts_with('>') && is_name(name) {
        Some(Name::Found { name: name.into(), end: start + len + 1 })
    } else {
        Some(Name::Malformed)
    }
}
