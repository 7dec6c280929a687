//! Parts a reply's text into reasoning, content and tool calls, as it comes.
//!
//! The result does not depend on how the text is cut: whatever more text could change is held back.

mod json;
mod piece;
mod scan;
mod value;
mod xml;

use std::sync::Arc;

use piece::Verdict;
pub use piece::{Answer, Piece};
use scan::{Next, Text};

use crate::dialect::Dialect;
use crate::markup::{CALL, END_CALL, END_THINK, Reasoning, THINK};
use crate::tools::Tool;

enum State {
    /// Nothing but white space has come, so the reply may still open a think block.
    Opening,
    Reasoning,
    /// A call has started inside the reasoning. It counts only if the reply ends without closing the block.
    Undecided,
    Content,
    Xml(xml::Reader),
    Hermes(json::Reader),
    /// A call of Llama 3 has no tag, so it counts only before any content.
    BeforeUntagged,
    Untagged(json::Reader),
    AfterCall,
}

impl State {
    fn before_content(dialect: Option<Dialect>) -> Self {
        if dialect == Some(Dialect::Llama3Json) { Self::BeforeUntagged } else { Self::Content }
    }
}

pub struct Parser {
    dialect: Option<Dialect>,
    tools: Arc<[Tool]>,
    state: State,
    unread: String,
    /// White space that is only framing if a tag follows it.
    space: String,
    /// Whether the reasoning, or after it the content, has any text yet.
    has_text: bool,
    is_after_markup: bool,
    pieces: Vec<Piece>,
}

impl Parser {
    /// Calls are read only if there is a dialect.
    pub fn new(reasoning: Reasoning, dialect: Option<Dialect>, tools: Arc<[Tool]>) -> Self {
        let state = match reasoning {
            Reasoning::Open => State::Reasoning,
            Reasoning::Possible => State::Opening,
            Reasoning::Closed => State::before_content(dialect),
        };

        let is_after_markup = reasoning == Reasoning::Open;
        Self {
            dialect,
            tools,
            state,
            unread: String::new(),
            space: String::new(),
            has_text: false,
            is_after_markup,
            pieces: vec![],
        }
    }

    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        self.unread += text;
        while self.advance(false).is_some() {}
        std::mem::take(&mut self.pieces)
    }

    /// If the token limit cut the reply, an open call is left out. A call that the model left open becomes
    /// text.
    pub fn finish(mut self, is_cut: bool) -> Vec<Piece> {
        match &self.state {
            State::Xml(_) | State::Hermes(_) | State::AfterCall if is_cut => return vec![],
            State::Untagged(reader) if is_cut && reader.has_announced() => return vec![],
            State::Content if is_cut && (self.is_after_markup || self.unread.starts_with(CALL)) => {
                return vec![];
            }
            State::Undecided if is_cut => self.give(self.unread.len()),
            State::Undecided => self.enter(State::Content, 0),
            _ => {}
        }
        while self.advance(true).is_some() {}
        if matches!(self.state, State::Content) && !self.is_after_markup && !self.space.is_empty() {
            self.pieces.push(Piece::Content(self.space));
        }
        self.pieces
    }

    /// Takes one step, or none if it needs more text.
    fn advance(&mut self, is_all: bool) -> Option<()> {
        let text = Text { text: &self.unread, is_all };
        let verdict = match &mut self.state {
            State::Opening => {
                match text.after_space(0, &[THINK])? {
                    Next::Tag(_, end) => self.enter(State::Reasoning, end),
                    Next::Other => self.state = State::before_content(self.dialect),
                }
                return Some(());
            }
            State::Reasoning | State::Content => return self.read_text(is_all),
            State::Undecided => {
                self.give(self.unread.find(END_THINK)?);
                self.state = State::Reasoning;
                return Some(());
            }
            State::AfterCall => {
                let closer = if self.dialect == Some(Dialect::Llama3Json) { ";" } else { END_CALL };
                let end = if let Next::Tag(_, end) = text.after_space(0, &[closer])? { end } else { 0 };
                self.unread.drain(..end);
                self.state = State::before_content(self.dialect);
                return Some(());
            }
            State::BeforeUntagged => {
                self.state = match text.after_space(0, &["{"])? {
                    Next::Tag(..) => State::Untagged(json::Reader::default()),
                    Next::Other => State::Content,
                };
                return Some(());
            }
            State::Untagged(reader) => reader.read(text, Some(&self.tools), &mut self.pieces)?,
            State::Xml(reader) => reader.read(text.from(CALL.len()), &self.tools, &mut self.pieces)?,
            State::Hermes(reader) => reader.read(text.from(CALL.len()), None, &mut self.pieces)?,
        };
        let tag_len = if matches!(self.state, State::Untagged(_)) { 0 } else { CALL.len() };
        match verdict {
            Verdict::Complete(len) => {
                self.pieces.push(Piece::CallComplete);
                self.unread.drain(..tag_len + len);
                self.state = State::AfterCall;
                self.is_after_markup = true;
                self.space.clear();
            }
            Verdict::Malformed(len) => {
                self.state = State::Content;
                self.give(tag_len + len);
            }
        }
        Some(())
    }

    /// Reads reasoning or content, up to the next tag that counts there.
    fn read_text(&mut self, is_all: bool) -> Option<()> {
        let is_reasoning = matches!(self.state, State::Reasoning);
        let has_tagged_calls = self.dialect.is_some_and(|dialect| dialect != Dialect::Llama3Json);
        let tags: &[&str] = match (is_reasoning, has_tagged_calls) {
            (true, true) => &[END_THINK, CALL],
            (true, false) => &[END_THINK],
            (false, true) => &[CALL],
            (false, false) => &[],
        };
        self.give(Text { text: &self.unread, is_all }.find(0, tags));
        let text = Text { text: &self.unread, is_all };
        match (text.at(0, tags)?, self.dialect) {
            (Next::Tag(CALL, end), Some(dialect)) => {
                let (opening, reader) = match dialect {
                    Dialect::QwenXml => (xml::FUNCTION, State::Xml(xml::Reader::default())),
                    _ => ("{", State::Hermes(json::Reader::default())),
                };
                match text.after_space(end, &[opening])? {
                    Next::Tag(..) => self.state = if is_reasoning { State::Undecided } else { reader },
                    Next::Other => self.give(end),
                }
            }
            (Next::Tag(_, end), _) => self.enter(State::before_content(self.dialect), end),
            (Next::Other, _) => return None,
        }
        Some(())
    }

    /// Goes into or out of the think block, past `len` bytes of markup.
    fn enter(&mut self, state: State, len: usize) {
        self.unread.drain(..len);
        self.space.clear();
        self.state = state;
        self.has_text = false;
        self.is_after_markup = true;
    }

    /// Gives out `len` bytes as what the state reads, less any white space that may be framing.
    fn give(&mut self, len: usize) {
        let is_reasoning = matches!(self.state, State::Reasoning | State::Undecided);
        let mut text = std::mem::take(&mut self.space);
        text.extend(self.unread.drain(..len));
        if self.is_after_markup && !self.has_text {
            text.drain(..text.len() - text.trim_start().len());
        }
        if is_reasoning || self.dialect.is_some() {
            self.space = text.split_off(text.trim_end().len());
        }
        if !text.is_empty() {
            self.has_text = true;
            self.is_after_markup = false;
            self.pieces.push(if is_reasoning { Piece::Reasoning(text) } else { Piece::Content(text) });
        }
    }
}
