//! What the parser makes of a reply.

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Reasoning(String),
    Content(String),
    /// A call of this function starts.
    Call(String),
    /// The call's JSON goes on. Only a call that is complete closes it.
    Arguments(String),
    CallComplete,
}

/// What a call's reader made of the text after the call's tag, with how many bytes of it that took.
pub enum Verdict {
    Complete(usize),
    Malformed(usize),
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
        let mut answer = Self::default();
        let mut name = String::new();
        let mut arguments = String::new();
        for piece in pieces {
            match piece {
                Piece::Reasoning(text) => answer.reasoning += &text,
                Piece::Content(text) => answer.content += &text,
                Piece::Call(called) => {
                    name = called;
                    arguments.clear();
                }
                Piece::Arguments(text) => arguments += &text,
                Piece::CallComplete => {
                    answer.calls.push((std::mem::take(&mut name), std::mem::take(&mut arguments)))
                }
            }
        }
        answer
    }
}
