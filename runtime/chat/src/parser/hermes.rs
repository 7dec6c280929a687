//! Hermes' calls: one JSON object with `name` and `arguments`.

use serde::Deserialize;
use serde_json::Value;

use super::piece::{Piece, Verdict};
use super::scan::Text;
use crate::tools::is_name;

#[derive(Deserialize)]
struct Call {
    name: String,
    #[serde(alias = "parameters")]
    arguments: Option<Value>,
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
    pub(super) fn read(&mut self, Text { text, is_all }: Text, pieces: &mut Vec<Piece>) -> Option<Verdict> {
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
                            self.start_streaming(&text[..at], pieces);
                        }
                    }
                }
                b'}' | b']' if self.depth == 1 => return Some(self.conclude(&text[..self.at], pieces)),
                b'}' | b']' => {
                    self.depth -= 1;
                    if self.depth == 1 && self.streaming != Streaming::NotStarted {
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

    fn start_streaming(&mut self, before: &str, pieces: &mut Vec<Piece>) {
        if let Ok(Call { name, arguments: Some(Value::Object(_)) }) =
            serde_json::from_str(&format!("{before}{{}}}}"))
            && is_name(&name)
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

    fn conclude(&self, object: &str, pieces: &mut Vec<Piece>) -> Verdict {
        let call = serde_json::from_str(object).ok().filter(|call: &Call| is_name(&call.name));
        let Some(Call { name, arguments }) = call else { return Verdict::Malformed(object.len()) };
        if self.streaming != Streaming::NotStarted {
            pieces.push(Piece::Arguments("}".into()));
            return Verdict::Complete(object.len());
        }
        let arguments = match arguments {
            None => "{}".into(),
            Some(object @ Value::Object(_)) => object.to_string(),
            Some(Value::String(json)) if json.parse().is_ok_and(|value: Value| value.is_object()) => json,
            Some(_) => return Verdict::Malformed(object.len()),
        };
        pieces.push(Piece::Call(name));
        pieces.push(Piece::Arguments(arguments));
        Verdict::Complete(object.len())
    }
}
