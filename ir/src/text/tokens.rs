//! The tokens of IR text. White space is free, and `#` starts a comment.

use serde_json::Value as Json;

use super::Parsed;

/// The text that has not been read yet.
#[derive(Clone, Copy)]
pub(super) struct Tokens<'a> {
    pub rest: &'a str,
}

impl<'a> Tokens<'a> {
    /// The text from the next token on.
    pub fn peek(&self) -> &'a str {
        let mut text = self.rest.trim_start();
        while text.starts_with('#') {
            text = text.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
        }
        text
    }

    pub fn eat(&mut self, token: &str) -> bool {
        let Some(rest) = self.peek().strip_prefix(token) else { return false };
        self.rest = rest;
        true
    }

    /// Takes a keyword, but not a longer word that starts with it.
    pub fn eat_word(&mut self, keyword: &str) -> bool {
        let mut ahead = *self;
        let is_next = ahead.word() == Ok(keyword);
        if is_next {
            *self = ahead;
        }
        is_next
    }

    pub fn expect(&mut self, token: &str) -> Parsed<()> {
        if self.eat(token) { Ok(()) } else { Err(self.unexpected(&format!("`{token}`"))) }
    }

    pub fn word(&mut self) -> Parsed<&'a str> {
        self.run_of("_-.")
    }

    /// The name of a variable, which expressions must be able to spell.
    pub fn identifier(&mut self) -> Parsed<&'a str> {
        self.run_of("_")
    }

    fn run_of(&mut self, punctuation: &str) -> Parsed<&'a str> {
        let text = self.peek();
        let end =
            text.find(|c: char| !c.is_ascii_alphanumeric() && !punctuation.contains(c)).unwrap_or(text.len());
        if end == 0 {
            return Err(self.unexpected("a name"));
        }
        self.rest = &text[end..];
        Ok(&text[..end])
    }

    pub fn value_name(&mut self) -> Parsed<&'a str> {
        self.expect("%")?;
        self.word()
    }

    /// A number, string or boolean as JSON spells it.
    pub fn scalar(&mut self) -> Parsed<Json> {
        let text = self.peek();
        let mut scalars = serde_json::Deserializer::from_str(text).into_iter();
        let value = scalars.next().and_then(Result::ok);
        let value = value.ok_or_else(|| self.unexpected("a number, a quoted string, true or false"))?;
        self.rest = &text[scalars.byte_offset()..];
        Ok(value)
    }

    /// The source of an expression. Outside its own brackets and quotes, it ends before any of `ends`.
    pub fn expression(&mut self, ends: &[char]) -> &'a str {
        let text = self.rest;
        let mut depth = 0;
        let mut quote = None;
        let is_end = |&(_, c): &(usize, char)| {
            match (quote, c) {
                (Some(open), _) if c == open => quote = None,
                (Some(_), _) => {}
                _ if depth == 0 && ends.contains(&c) => return true,
                (None, '"' | '\'') => quote = Some(c),
                (None, '(' | '[' | '{') => depth += 1,
                (None, ')' | ']' | '}') => depth -= 1,
                _ => {}
            }
            false
        };
        let end = text.char_indices().find(is_end).map_or(text.len(), |(index, _)| index);
        self.rest = &text[end..];
        text[..end].trim()
    }

    pub fn unexpected(&mut self, wanted: &str) -> String {
        self.rest = self.peek();
        match self.rest.split_whitespace().next() {
            Some(found) => format!("expected {wanted}, found `{found:.60}`"),
            None => format!("expected {wanted}, found the end of the text"),
        }
    }
}
