//! Reads a calibration file: one JSON record a line, with `messages` and any `tools`, or with `text`.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use eitri_api::openai::read_chat;
use eitri_chat::Prompter;
use eitri_chat::tokenizer::Tokenizer;
use eitri_ir::artifact::ChatInfo;
use eitri_models::read_corpus;
use serde_json::Value;

#[derive(Clone)]
pub struct Calibration {
    pub file: PathBuf,
    pub max_samples: usize,
    /// Memory grows with the samples' tokens, and time with the square of each one's.
    pub max_tokens: usize,
}

impl Calibration {
    /// If the file has more records than are wanted, it takes some at even distances.
    pub fn samples(
        &self,
        tokenizer: &Tokenizer,
        chat: &ChatInfo,
        vocabulary: usize,
        max_context: usize,
    ) -> Result<Vec<Vec<u32>>> {
        let text = read_corpus(&self.file)?;
        let prompter = Prompter::new(chat, None, tokenizer);
        let place = |line: usize| format!("cannot use line {line} of {}", self.file.display());
        let parse = |(line, record): (usize, &str)| {
            let record: Value =
                record.parse().with_context(|| format!("{}, which must be one JSON record", place(line)))?;
            anyhow::Ok((line, record))
        };
        let records: Vec<_> = (1..)
            .zip(text.lines())
            .filter(|(_, line)| !line.trim().is_empty())
            .map(parse)
            .collect::<Result<_>>()?;
        let count = records.len().min(self.max_samples);
        let mut samples = vec![];
        for (line, record) in (0..count).map(|index| &records[index * records.len() / count]) {
            let tokens = tokens_of(record, tokenizer, &prompter).with_context(|| place(*line))?;
            ensure!(
                tokens.iter().all(|&token| (token as usize) < vocabulary),
                "{}: it has a token that the model lacks",
                place(*line)
            );
            if tokens.len() > 1 {
                samples.push(ends_of(&tokens, self.max_tokens.min(max_context)));
            }
        }
        ensure!(!samples.is_empty(), "{} has no text; give it a record on each line", self.file.display());
        Ok(samples)
    }
}

fn tokens_of(record: &Value, tokenizer: &Tokenizer, prompter: &Result<Prompter>) -> Result<Vec<u32>> {
    if let Some(text) = record.as_str().or(record["text"].as_str()) {
        return tokenizer.encode(text, true);
    }
    ensure!(record["messages"].is_array(), "it needs `messages` or `text`");
    let (prompter, mut chat) = match prompter {
        Ok(prompter) => (prompter, read_chat(record).map_err(|error| anyhow!(error.message))?),
        Err(error) => bail!("{error:#}, or calibrate on `text`"),
    };
    // Samples do not go through the tower, so a chat counts without its images.
    for message in &mut chat.messages {
        message.images.clear();
    }
    Ok(prompter.prompt(tokenizer, chat, u32::MAX as usize)?.0.tokens)
}

/// A long record keeps its start and its end: agents' records open alike, and differ at the end.
fn ends_of(tokens: &[u32], max_tokens: usize) -> Vec<u32> {
    let (start, rest) = tokens.split_at(tokens.len().min(max_tokens / 4));
    [start, &rest[rest.len().saturating_sub(max_tokens - start.len())..]].concat()
}
