//! The flags that say how a model is loaded. `run`, `serve` and `bench` share them.

use std::num::NonZero;
use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};
use eitri_engine::draft::{DraftHead, DraftMode, DraftOptions, MAX_BRANCHES, MAX_DEPTH};
use eitri_engine::{LoadOptions, MAX_THREADS};
use eitri_ir::image::{GROUP_PATCHES, MAX_PATCHES};
use eitri_ir::step::{MAX_SEGMENTS, MAX_TREE_ROWS};

#[derive(Args)]
pub struct ModelFlags {
    /// The most tokens in a prompt and its reply, such as 8192 or 32k [default: the model's limit, up to 32768 and what --cache-memory or the device holds]
    #[arg(long, short_alias = 'c', aliases = ["max-model-len", "ctx-size"], value_name = "N", value_parser = parse_context)]
    context: Option<NonZero<usize>>,
    /// Threads that run kernels on the CPU [default: one for each core]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=i64::from(MAX_THREADS)))]
    threads: Option<u16>,
    #[command(flatten)]
    drafts: DraftFlags,
    /// Memory for KV pages and snapshots, such as 512M or 4G [default: three contexts and at least 16 state slots, or what the device holds]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    cache_memory: Option<usize>,
    /// Compute every prompt from its start
    #[arg(long)]
    no_prefix_cache: bool,
    /// On thor and sm120, do not bring later weights into the L2 cache while small kernels run
    #[arg(long)]
    no_prefetch: bool,
    /// Whether the chat template asks the model to think first [default: the template's choice]
    #[arg(long, value_enum)]
    reasoning: Option<Switch>,
    /// A Jinja template to use instead of the checkpoint's
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// Scale larger images down to this many tokens, of 32 x 32 pixels each [default: 2048]
    #[arg(long, alias = "image-max-tokens", value_name = "N", value_parser = value_parser!(u16).range(1..=(MAX_PATCHES / GROUP_PATCHES) as i64))]
    image_tokens: Option<u16>,
}

#[derive(Args)]
struct DraftFlags {
    /// Where speculative decoding gets its guesses; answers are the same with all [default: auto]
    #[arg(long, value_enum)]
    draft: Option<Drafters>,
    /// The depth of an MTP tree of fixed shape; for the other drafters, a limit
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=MAX_DEPTH.into()))]
    draft_steps: Option<u8>,
    /// The guesses for each position of such a tree, where 1 makes a chain; or else a limit
    #[arg(long, value_name = "K", value_parser = value_parser!(u8).range(1..=MAX_BRANCHES.into()))]
    draft_top_k: Option<u8>,
    /// The most rows that a step verifies for one request, the last token included [default: what pays on this device]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=MAX_TREE_ROWS as i64))]
    draft_nodes: Option<u8>,
    /// When the MTP layer's guesses meet its whole LM head [default: deferred, unless the tree has a fixed shape]
    #[arg(long, value_enum)]
    draft_head: Option<HeadTiming>,
}

#[derive(Clone, Copy, ValueEnum)]
enum HeadTiming {
    /// Guess from a shortlist of tokens, and then check all guesses at once
    Deferred,
    /// In every pass
    Full,
}

#[derive(Clone, Copy, ValueEnum)]
enum Drafters {
    /// Both drafters, in one tree that is sized for this device
    Auto,
    Off,
    /// Only the model's own MTP layer
    Mtp,
    /// Only what followed the same tokens in earlier text
    Lookup,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Switch {
    On,
    Off,
}

impl ModelFlags {
    pub fn options(&self) -> LoadOptions {
        let DraftFlags { draft, draft_steps, draft_top_k, draft_nodes, draft_head } = self.drafts;
        let head = draft_head.map(|timing| match timing {
            HeadTiming::Deferred => DraftHead::Deferred,
            HeadTiming::Full => DraftHead::Full,
        });
        let mode = draft.map(|drafters| match drafters {
            Drafters::Auto => DraftMode::Auto,
            Drafters::Off => DraftMode::Off,
            Drafters::Mtp => DraftMode::Mtp,
            Drafters::Lookup => DraftMode::Lookup,
        });
        LoadOptions {
            context: self.context,
            threads: self.threads.and_then(|threads| NonZero::new(threads.into())),
            drafts: DraftOptions { mode, steps: draft_steps, top_k: draft_top_k, nodes: draft_nodes, head },
            cache_memory: self.cache_memory,
            no_prefix_cache: self.no_prefix_cache,
            no_prefetch: self.no_prefetch,
            reasoning: self.reasoning.map(|switch| switch == Switch::On),
            chat_template: self.chat_template.clone(),
            image_tokens: self.image_tokens.and_then(|tokens| NonZero::new(tokens.into())),
            ..LoadOptions::default()
        }
    }
}

/// No more requests than a step has rows can share one.
pub fn parse_requests(text: &str) -> Result<NonZero<usize>, String> {
    let count = text.parse().ok().filter(|count: &NonZero<usize>| count.get() <= MAX_SEGMENTS);
    count.ok_or_else(|| format!("expected a number from 1 to {MAX_SEGMENTS}"))
}

fn parse_context(text: &str) -> Result<NonZero<usize>, &'static str> {
    let tokens = parse_tokens(text).ok().and_then(|tokens| NonZero::new(tokens as usize));
    tokens
        .ok_or("expected a count of tokens above 0, such as 8192 or 32k; leave the flag out for the default")
}

/// A `k` counts 1024 tokens, as in the names of contexts.
pub fn parse_tokens(text: &str) -> Result<u32, &'static str> {
    let (digits, unit) = text.strip_suffix(['k', 'K']).map_or((text, 1), |digits| (digits, 1024));
    let tokens = digits.parse::<u32>().ok().and_then(|count| count.checked_mul(unit));
    tokens.ok_or("expected a count of tokens, such as 8192 or 32k")
}

/// Reads a count of bytes. Every unit counts in 1024s, so bytesize, which reads `4G` as 4 * 10^9, will not do.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_ascii_lowercase();
    let prefix = unit.trim_end_matches('b').trim_end_matches('i');
    let power = ["", "k", "m", "g", "t"].iter().position(|&known| known == prefix);
    match (number.trim().parse::<f64>(), power) {
        (Ok(number @ 0.0..), Some(power)) => Ok((number * 1024f64.powi(power as i32)) as usize),
        _ => Err("expected a size such as 512M or 4G".into()),
    }
}
