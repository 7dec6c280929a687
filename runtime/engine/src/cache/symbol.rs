//! What the cache knows a token by.

use eitri_chat::PromptImage;

/// A text's token is known by its id. All images have one id, so their tokens are known by 63 bits of the digest of
/// their pixels, under a top bit that no id has.
pub type Symbol = u64;

const IS_IMAGE: Symbol = 1 << 63;

/// Images may reach beyond `tokens`.
pub fn symbols(tokens: &[u32], images: &[PromptImage]) -> Vec<Symbol> {
    let mut symbols: Vec<Symbol> = tokens.iter().map(|&token| token.into()).collect();
    for one in images {
        let words = one.image.digest.as_chunks().0.iter().cycle();
        for (symbol, &word) in symbols.iter_mut().take(one.span().end()).skip(one.start).zip(words) {
            *symbol = IS_IMAGE | Symbol::from_le_bytes(word);
        }
    }
    symbols
}
