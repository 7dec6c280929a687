//! Takes a chat's images through its template.
//!
//! An image becomes a mark in its message's text, which no client can write, and so stays in place while the history
//! is reshaped. The template gets a part for each mark, and writes a token for it. That is then repeated for each
//! group of the image's patches.

use serde_json::{Value, json};

use crate::cancellation::Cancellation;
use crate::image::{ImageError, ImageFile, ImageReader};
use crate::message::{Attachment, Message, Role};
use crate::prompt::{Prompt, PromptError, PromptImage};
use crate::tokenizer::BREAK;

/// A refusal would end the agent's conversation for good, since the result stays in its history.
const LEFT_OUT: &str = "[The tool returned an image, which this model cannot see.]";
const MARK_END: char = ';';

fn mark_start() -> String {
    format!(">{BREAK}image")
}

/// Refuses an image that the model cannot take, or for a tool's result, says so in its text.
pub fn check(message: &mut Message, has_tower: bool) -> Result<(), PromptError> {
    let Some(Attachment { file, .. }) = message.images.first() else { return Ok(()) };
    match (message.role, has_tower) {
        (Role::User | Role::Tool, true) => Ok(()),
        (Role::Tool, false) => {
            rewrite(message, |_| {}, |_| LEFT_OUT.into());
            Ok(())
        }
        (_, false) => Err(file.refusal(ImageError::NoTower)),
        (_, true) => Err(file.refusal(ImageError::WrongRole)),
    }
}

/// Moves a message's images to `files`, and leaves their marks. `escape` gets each text between them.
pub fn mark(message: &mut Message, files: &mut Vec<ImageFile>, escape: impl Fn(&mut String)) {
    rewrite(message, escape, |file| {
        files.push(file);
        format!("{}{}{MARK_END}", mark_start(), files.len() - 1)
    });
}

fn rewrite(message: &mut Message, edit: impl Fn(&mut String), mut stand_in: impl FnMut(ImageFile) -> String) {
    if message.images.is_empty() {
        return edit(&mut message.content);
    }
    let whole = std::mem::take(&mut message.content);
    let edited = |text: &str| {
        let mut text = text.into();
        edit(&mut text);
        text
    };
    let mut start = 0;
    for Attachment { at, file } in message.images.drain(..) {
        message.content += &(edited(&whole[start..at]) + &stand_in(file));
        start = at;
    }
    message.content += &edited(&whole[start..]);
}

/// The text before the first mark, and then each mark's number with the text after it.
fn split(content: &str) -> (&str, Vec<(usize, &str)>) {
    let mark_start = mark_start();
    let mut pieces = content.split(&mark_start);
    let first = pieces.next().unwrap_or_default();
    let numbered = pieces.filter_map(|piece| piece.split_once(MARK_END));
    (first, numbered.filter_map(|(number, text)| Some((number.parse().ok()?, text))).collect())
}

/// A message's content as a template gets it, if it has marks.
pub fn parts(content: &str) -> Option<Vec<Value>> {
    let (first, marked) = split(content);
    let text_part = |text: &str| (!text.is_empty()).then(|| json!({ "type": "text", "text": text }));
    let later = marked.iter().flat_map(|(_, text)| [Some(json!({ "type": "image" })), text_part(text)]);
    (!marked.is_empty()).then(|| text_part(first).into_iter().chain(later.flatten()).collect())
}

/// The files in the order of their marks.
pub fn in_order<'a>(messages: &[Message], files: &'a [ImageFile]) -> Vec<&'a ImageFile> {
    let marks = messages.iter().flat_map(|message| split(&message.content).1);
    marks.filter_map(|(number, _)| files.get(number)).collect()
}

/// Repeats each image's token. The files are decoded only once it is known that the prompt fits the context.
pub fn expand(
    short: Prompt,
    files: &[&ImageFile],
    reader: &ImageReader,
    context: usize,
    cancellation: &Cancellation,
) -> Result<Prompt, PromptError> {
    let opened = reader.open(files)?;
    let token = reader.vision.token;
    let places: Vec<usize> = (0..short.tokens.len()).filter(|&place| short.tokens[place] == token).collect();
    if places.len() != files.len() {
        return Err(PromptError::ImageTokens { tokens: places.len(), images: files.len() });
    }
    let moved = |len: usize| {
        let earlier = &opened[..places.partition_point(|&place| place < len)];
        len + earlier.iter().map(|one| one.size.tokens() - 1).sum::<usize>()
    };
    let len = moved(short.tokens.len());
    if len >= context && !files.is_empty() {
        return Err(PromptError::TooLong { tokens: len, context });
    }

    let mut prompt = Prompt { tokens: vec![], marks: short.marks, images: vec![] };
    for mark in &mut prompt.marks {
        mark.len = moved(mark.len);
    }
    let mut texts = short.tokens.split(|&other| other == token);
    for (one, before) in opened.into_iter().zip(&mut texts) {
        cancellation.check()?;
        let image = reader.read(one)?;
        prompt.tokens.extend(before);
        let start = prompt.tokens.len();
        prompt.tokens.resize(start + image.size.tokens(), token);
        prompt.images.push(PromptImage { start, image });
    }
    prompt.tokens.extend(texts.flatten());
    Ok(prompt)
}
