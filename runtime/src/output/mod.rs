//! Parts a reply's text into reasoning, content and tool calls, as it comes.
//!
//! The result does not depend on how the text is cut: whatever more text could change is held back.

mod hermes;
mod scan;
mod value;
mod xml;

use eitri_ir::artifact::ToolCallDialect;
use scan::{Next, Text};

use crate::tools::Tool;

pub const THINK: &str = "<think>";
pub const END_THINK: &str = "</think>";
pub const CALL: &str = "<tool_call>";
pub const END_CALL: &str = "</tool_call>";
pub const MARKUP: [&str; 4] = [THINK, END_THINK, CALL, END_CALL];

/// How the prompt leaves the think block.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reasoning {
    Open,
    /// The reply may open one itself.
    Possible,
    Closed,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Reasoning(String),
    Content(String),
    /// A call of this function starts.
    Call(String),
    /// More of its JSON, which only a call that is complete closes.
    Arguments(String),
    CallComplete,
}

/// What a call's reader made of the text after `<tool_call>`, with how much of it that took.
enum Verdict {
    Complete(usize),
    Malformed(usize),
}

enum State {
    Opening,
    Reasoning,
    /// At a call in reasoning, which counts only if the reply ends without closing the block.
    Undecided,
    Content,
    Xml(xml::Reader),
    Hermes(hermes::Reader),
    AfterCall,
}

pub struct Parser {
    dialect: Option<ToolCallDialect>,
    tools: Vec<Tool>,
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
    pub fn new(reasoning: Reasoning, dialect: Option<ToolCallDialect>, tools: Vec<Tool>) -> Self {
        let state = match reasoning {
            Reasoning::Open => State::Reasoning,
            Reasoning::Possible => State::Opening,
            Reasoning::Closed => State::Content,
        };
        let (unread, space) = Default::default();
        let is_after_markup = reasoning == Reasoning::Open;
        Self { dialect, tools, state, unread, space, has_text: false, is_after_markup, pieces: vec![] }
    }

    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        self.unread += text;
        while self.advance(false).is_some() {}
        std::mem::take(&mut self.pieces)
    }

    /// A call that the token limit `is_cut` in is left out. One that the model left open is text.
    pub fn finish(mut self, is_cut: bool) -> Vec<Piece> {
        match self.state {
            State::Xml(_) | State::Hermes(_) | State::AfterCall if is_cut => return vec![],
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
                    Next::Other => self.state = State::Content,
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
                let end = if let Next::Tag(_, end) = text.after_space(0, &[END_CALL])? { end } else { 0 };
                self.unread.drain(..end);
                self.state = State::Content;
                return Some(());
            }
            State::Xml(reader) => reader.read(text.from(CALL.len()), &self.tools, &mut self.pieces)?,
            State::Hermes(reader) => reader.read(text.from(CALL.len()), &mut self.pieces)?,
        };
        match verdict {
            Verdict::Complete(len) => {
                self.pieces.push(Piece::CallComplete);
                self.unread.drain(..CALL.len() + len);
                (self.state, self.is_after_markup) = (State::AfterCall, true);
                self.space.clear();
            }
            Verdict::Malformed(len) => {
                self.state = State::Content;
                self.give(CALL.len() + len);
            }
        }
        Some(())
    }

    /// Reasoning or content, up to the next tag that counts there.
    fn read_text(&mut self, is_all: bool) -> Option<()> {
        let is_reasoning = matches!(self.state, State::Reasoning);
        let tags = &[END_THINK, CALL][usize::from(!is_reasoning)..1 + usize::from(self.dialect.is_some())];
        self.give(Text { text: &self.unread, is_all }.find(0, tags));
        let text = Text { text: &self.unread, is_all };
        match (text.at(0, tags)?, self.dialect) {
            (Next::Tag(CALL, end), Some(dialect)) => {
                let (opening, reader) = match dialect {
                    ToolCallDialect::QwenXml => (xml::FUNCTION, State::Xml(xml::Reader::default())),
                    ToolCallDialect::HermesJson => ("{", State::Hermes(hermes::Reader::default())),
                };
                match text.after_space(end, &[opening])? {
                    Next::Tag(..) => self.state = if is_reasoning { State::Undecided } else { reader },
                    Next::Other => self.give(end),
                }
            }
            (Next::Tag(_, end), _) => self.enter(State::Content, end),
            (Next::Other, _) => return None,
        }
        Some(())
    }

    /// Goes into or out of the think block, past `len` bytes of markup.
    fn enter(&mut self, state: State, len: usize) {
        self.unread.drain(..len);
        self.space.clear();
        (self.state, self.has_text, self.is_after_markup) = (state, false, true);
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
            (self.has_text, self.is_after_markup) = (true, false);
            self.pieces.push(if is_reasoning { Piece::Reasoning(text) } else { Piece::Content(text) });
        }
    }
}

/// What a whole reply's pieces add up to.
#[derive(Debug, Default, PartialEq)]
pub struct Answer {
    pub reasoning: String,
    pub content: String,
    /// The name and the arguments of each complete call.
    pub calls: Vec<(String, String)>,
}

impl FromIterator<Piece> for Answer {
    fn from_iter<I: IntoIterator<Item = Piece>>(pieces: I) -> Self {
        let (mut answer, mut call) = (Self::default(), <(String, String)>::default());
        for piece in pieces {
            match piece {
                Piece::Reasoning(text) => answer.reasoning += &text,
                Piece::Content(text) => answer.content += &text,
                Piece::Call(name) => call = (name, String::new()),
                Piece::Arguments(text) => call.1 += &text,
                Piece::CallComplete => answer.calls.push(std::mem::take(&mut call)),
            }
        }
        answer
    }
}
