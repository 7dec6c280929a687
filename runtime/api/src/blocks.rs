//! Groups a reply's pieces into blocks, for the protocols in which a reply is a list of them.

use eitri_chat::parser::Piece;

#[derive(Clone, PartialEq)]
pub enum BlockKind {
    Reasoning,
    Text,
    /// A call of this function. The block's text is its arguments.
    Call(String),
}

pub enum Change {
    Opened(BlockKind),
    Grew(BlockKind, String),
    /// The block is complete, with this text.
    Closed(BlockKind, String),
    /// The call that was open is malformed or cut, so nobody should run it.
    Abandoned,
}

#[derive(Default)]
pub struct Blocks {
    open: Option<(BlockKind, String)>,
}

impl Blocks {
    pub fn push(&mut self, pieces: Vec<Piece>) -> Vec<Change> {
        let mut changes = vec![];
        for piece in pieces {
            match piece {
                Piece::Reasoning(text) => self.write(BlockKind::Reasoning, text, &mut changes),
                Piece::Content(text) => self.write(BlockKind::Text, text, &mut changes),
                Piece::Call(name) => self.start(BlockKind::Call(name), &mut changes),
                Piece::Arguments(text) => changes.extend(self.grow(text)),
                Piece::CallComplete => {
                    changes.extend(self.open.take().map(|(kind, text)| Change::Closed(kind, text)))
                }
            }
        }
        changes
    }

    /// Ends the block that is open, if one is.
    pub fn end(&mut self) -> Option<Change> {
        Some(match self.open.take()? {
            (BlockKind::Call(_), _) => Change::Abandoned,
            (kind, text) => Change::Closed(kind, text),
        })
    }

    fn write(&mut self, kind: BlockKind, text: String, changes: &mut Vec<Change>) {
        if self.open.as_ref().is_none_or(|(open, _)| *open != kind) {
            self.start(kind, changes);
        }
        changes.extend(self.grow(text));
    }

    fn start(&mut self, kind: BlockKind, changes: &mut Vec<Change>) {
        changes.extend(self.end());
        changes.push(Change::Opened(kind.clone()));
        self.open = Some((kind, String::new()));
    }

    fn grow(&mut self, more: String) -> Option<Change> {
        let (kind, text) = self.open.as_mut()?;
        text.push_str(&more);
        Some(Change::Grew(kind.clone(), more))
    }
}
