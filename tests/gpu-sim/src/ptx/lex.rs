//! Cuts PTX into words and punctuation, dropping comments.

#[derive(Clone, Copy)]
pub struct Token<'t> {
    pub text: &'t str,
    pub line: u32,
}

pub fn is_word(text: &str) -> bool {
    text.starts_with(is_word_character)
}

fn is_word_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_$%.".contains(c)
}

pub fn tokens(source: &str) -> Vec<Token<'_>> {
    let mut tokens = vec![];
    let mut rest = source.trim_start_matches('\u{feff}');
    let mut line = 1;
    while let Some(first) = rest.chars().next() {
        let through =
            |skip: usize, end: &str| rest[skip..].find(end).map_or(rest.len(), |at| skip + at + end.len());
        let (len, is_token) = match first {
            '/' if rest.starts_with("//") => (through(2, "\n"), false),
            '/' if rest.starts_with("/*") => (through(2, "*/"), false),
            '"' => (through(1, "\""), true),
            _ if is_word_character(first) => (word_len(rest), true),
            _ => (first.len_utf8(), !first.is_whitespace()),
        };
        let text;
        (text, rest) = rest.split_at(len);
        if is_token {
            tokens.push(Token { text, line });
        }
        line += text.bytes().filter(|&byte| byte == b'\n').count() as u32;
    }
    tokens
}

/// A double colon is part of a word, as in `shared::cta`; a single one ends a label.
fn word_len(text: &str) -> usize {
    let len = text.find(|c| !is_word_character(c)).unwrap_or(text.len());
    text[len..].strip_prefix("::").map_or(len, |rest| len + 2 + word_len(rest))
}
