//! Looks for tags in text that may go on. `None` means that only more text can tell.

#[derive(Clone, Copy)]
pub struct Text<'a> {
    pub text: &'a str,
    /// Whether the reply has ended, so that no more text can come.
    pub is_all: bool,
}

pub enum Next {
    /// One of the tags is there, and ends at this byte.
    Tag(&'static str, usize),
    Other,
}

impl Text<'_> {
    pub fn from(self, start: usize) -> Self {
        Self { text: &self.text[start..], ..self }
    }

    pub fn at(self, start: usize, tags: &[&'static str]) -> Option<Next> {
        let rest = &self.text[start..];
        match tags.iter().find(|&tag| rest.starts_with(tag)) {
            Some(tag) => Some(Next::Tag(tag, start + tag.len())),
            None => (self.is_all || !tags.iter().any(|tag| tag.starts_with(rest))).then_some(Next::Other),
        }
    }

    pub fn after_space(self, start: usize, tags: &[&'static str]) -> Option<Next> {
        self.at(self.text.len() - self.text[start..].trim_start().len(), tags)
    }

    /// The first place from `start` on where a tag is or may yet be, or else the text's end.
    pub fn find(self, start: usize, tags: &[&'static str]) -> usize {
        let mut places = self.text[start..].match_indices('<').map(|(offset, _)| start + offset);
        places.find(|&place| !matches!(self.at(place, tags), Some(Next::Other))).unwrap_or(self.text.len())
    }
}
