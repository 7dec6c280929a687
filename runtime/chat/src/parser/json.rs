//! Hermes' and Llama 3's calls: one JSON object with `name`, and `arguments` or `parameters`.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::piece::{Piece, Verdict};
use super::scan::Text;
use super::value::is_json;
use crate::tools::{Tool, is_name};

#[derive(Deserialize)]
struct Call {
    name: String,
    #[serde(alias = "parameters")]
    arguments: Option<Box<RawValue>>,
}

impl Call {
    /// Without a tag before it, an object may as well be the answer. It is then a call only if it has
    /// arguments and names one of `untagged`.
    fn parse(object: &str, untagged: Option<&[Tool]>) -> Option<Self> {
        let call: Self = serde_json::from_str(object).ok().filter(|_| is_json(object))?;
        let is_offered =
            |tools: &[Tool]| call.arguments.is_some() && tools.iter().any(|tool| tool.name == call.name);
        (is_name(&call.name) && untagged.is_none_or(is_offered)).then_some(call)
    }

    /// The arguments as the text of an object, which some models put into a string.
    fn object(&self) -> Option<String> {
        let Some(json) = self.arguments.as_deref().map(RawValue::get) else { return Some("{}".into()) };
        if json.starts_with('{') {
            return Some(json.into());
        }
        let inner: String = serde_json::from_str(json).ok()?;
        inner.parse().is_ok_and(|value: Value| value.is_object()).then_some(inner)
    }
}

/// It follows the brackets, and parses the object once they close. If the name comes first, the
/// arguments are given out on the way, but for their last brace.
#[derive(Default)]
pub struct Reader {
    at: usize,
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
    has_nested: bool,
    streaming: Streaming,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Streaming {
    /// The call has not been announced, so its arguments come whole at its end.
    #[default]
    NotStarted,
    /// The arguments have been given out up to this byte.
    UpTo(usize),
    /// All but the arguments' last brace has been given out.
    Done,
}

impl Reader {
    /// Whether any of the call has been given out.
    pub fn has_announced(&self) -> bool {
        self.streaming != Streaming::NotStarted
    }

    /// `untagged` has the tools, if no tag came before the object.
    pub(super) fn read(
        &mut self,
        Text { text, is_all }: Text,
        untagged: Option<&[Tool]>,
        pieces: &mut Vec<Piece>,
    ) -> Option<Verdict> {
        while let Some(&byte) = text.as_bytes().get(self.at) {
            let at = self.at;
            self.at += 1;
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' if self.is_in_string => self.is_escaped = true,
                b'"' => self.is_in_string ^= true,
                // No string has a raw line end, and only a string has the next tag's bracket.
                b'\n' if self.is_in_string => return Some(Verdict::Malformed(at)),
                _ if self.is_in_string => {}
                b'<' => return Some(Verdict::Malformed(at)),
                b'{' | b'[' => {
                    self.depth += 1;
                    if self.depth == 2 && !self.has_nested {
                        self.has_nested = true;
                        if byte == b'{' {
                            self.start_streaming(&text[..at], untagged, pieces);
                        }
                    }
                }
                b'}' | b']' if self.depth == 1 => {
                    return Some(self.conclude(&text[..self.at], untagged, pieces));
                }
                b'}' | b']' => {
                    self.depth -= 1;
                    if self.depth == 1 && self.has_announced() {
                        self.stream(&text[..at], pieces);
                        self.streaming = Streaming::Done;
                    }
                }
                _ => {}
            }
        }
        self.stream(text, pieces);
        is_all.then_some(Verdict::Malformed(text.len()))
    }

    fn start_streaming(&mut self, before: &str, untagged: Option<&[Tool]>, pieces: &mut Vec<Piece>) {
        if let Some(Call { name, arguments: Some(arguments) }) =
            Call::parse(&format!("{before}{{}}}}"), untagged)
            && arguments.get() == "{}"
        {
            pieces.push(Piece::Call(name));
            self.streaming = Streaming::UpTo(before.len());
        }
    }

    fn stream(&mut self, text: &str, pieces: &mut Vec<Piece>) {
        if let Streaming::UpTo(given) = self.streaming
            && given < text.len()
        {
            pieces.push(Piece::Arguments(text[given..].into()));
            self.streaming = Streaming::UpTo(text.len());
        }
    }

    fn conclude(&self, object: &str, untagged: Option<&[Tool]>, pieces: &mut Vec<Piece>) -> Verdict {
        let Some(call) = Call::parse(object, untagged) else { return Verdict::Malformed(object.len()) };
        if self.has_announced() {
            pieces.push(Piece::Arguments("}".into()));
            return Verdict::Complete(object.len());
        }
        let Some(arguments) = call.object() else { return Verdict::Malformed(object.len()) };
        pieces.push(Piece::Call(call.name));
        pieces.push(Piece::Arguments(arguments));
        Verdict::Complete(object.len())
    }
}
