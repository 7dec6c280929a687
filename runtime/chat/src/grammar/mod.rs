//! Holds a reply to a grammar, with llguidance.
//!
//! The grammar masks the logits of each token that is drawn, and never sees a draft. So a tree
//! needs no rollback, and a wrong guess is rejected like any other.

mod lark;

use std::sync::Arc;

use anyhow::{Context, Result};
pub use lark::{Calls, Shape};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::markup::END_THINK;
use crate::tokenizer::Tokenizer;

/// The stack of any thread that builds or runs a grammar. llguidance recurses once for each reference and
/// property. Only the part that is used takes memory.
pub const STACK_BYTES: usize = 256 << 20;

/// A schema that no grammar can hold a reply to. The fault is the client's, and not the server's.
#[derive(Debug, thiserror::Error)]
#[error("the schema cannot be enforced: {0}; simplify it")]
pub struct Unenforceable(String);

impl Unenforceable {
    /// After its first line, llguidance lists its grammar.
    fn new(error: impl ToString) -> Self {
        Self(error.to_string().lines().next().unwrap_or_default().chars().take(300).collect())
    }
}

/// What all of a model's grammars share.
pub struct Grammars {
    factory: ParserFactory,
    end_think: Option<u32>,
}

impl Grammars {
    pub fn new(tokenizer: &Tokenizer, vocabulary: usize, stop_tokens: &[u32]) -> Result<Self> {
        let mut spellings = tokenizer.spellings()?.to_vec();
        spellings.resize(vocabulary, vec![]);
        let stops: Vec<u32> =
            stop_tokens.iter().copied().filter(|&token| (token as usize) < vocabulary).collect();
        let info = TokRxInfo::new(vocabulary as u32, *stops.first().context("the model has no stop token")?);
        let tokens: TokEnv =
            Arc::new(ApproximateTokEnv::new(TokTrie::from(&info, &spellings).with_eos_tokens(&stops)));
        let mut factory = ParserFactory::new_simple(&tokens)?;
        factory.quiet().limits_mut().verbose_errors = false;
        let end_think = tokenizer.id_of(END_THINK).filter(|&token| (token as usize) < vocabulary);
        Ok(Self { factory, end_think })
    }

    /// Only a strict tool is promised its schema. If the others' schemas cannot be enforced, a call is
    /// held to the names of its function and its parameters alone.
    pub fn constraint(&self, shape: &Shape) -> Result<Constraint, Unenforceable> {
        let compile = |is_loose: bool| {
            let lark = shape.lark(is_loose).ok_or_else(|| Unenforceable::new("its grammar is too large"))?;
            let matcher = Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(lark)));
            let mut constraint =
                Constraint { matcher, end_think: self.end_think.filter(|_| shape.is_reasoning) };
            constraint.allowed().map(|_| constraint)
        };
        let may_be_loose =
            shape.calls.as_ref().is_some_and(|calls| calls.tools.iter().all(|tool| !tool.is_strict));
        match compile(false) {
            Err(_) if may_be_loose => {
                let constraint = compile(true)?;
                // The cause would quote the request, which the log never does.
                log::warn!(
                    "a tool's schema cannot be enforced, so its arguments may have any values; mark the tool as strict to see why"
                );
                Ok(constraint)
            }
            exact => exact,
        }
    }
}

#[derive(Clone)]
pub struct Constraint {
    matcher: Matcher,
    /// While the think block is open, the token that closes it.
    pub end_think: Option<u32>,
}

impl Constraint {
    pub fn allowed(&mut self) -> Result<SimpleVob, Unenforceable> {
        self.matcher.compute_mask_or_eos().map_err(Unenforceable::new)
    }

    /// Takes the reply's next token, which must be allowed and not a stop token.
    pub fn push(&mut self, token: u32) -> Result<(), Unenforceable> {
        if self.end_think == Some(token) {
            self.end_think = None;
        }
        self.matcher.consume_token(token).map_err(Unenforceable::new)
    }
}
