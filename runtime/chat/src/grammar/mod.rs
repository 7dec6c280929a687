//! Holds a reply to a grammar, with llguidance.
//!
//! The grammar masks the logits of each token that is drawn, and never sees a draft. So a tree
//! needs no rollback, and a wrong guess is rejected like any other.

mod arguments;
mod bare;
mod rules;
mod shape;

use std::sync::Arc;

use anyhow::{Context, Result};
use arguments::Rigour;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
pub use shape::{Calls, Shape};

use crate::markup::{END_THINK, Reasoning};
use crate::schema::Schema;
use crate::tokenizer::Tokenizer;

/// The stack of any thread that builds or runs a grammar. llguidance recurses once for each reference and
/// property. Only the part that is used takes memory.
pub const STACK_BYTES: usize = 256 << 20;

/// A schema that no grammar can hold a reply to. The fault is the client's, and not the server's.
#[derive(Debug, thiserror::Error)]
#[error("{culprit} cannot be enforced: {cause}")]
pub struct Unenforceable {
    pub culprit: Culprit,
    /// This may quote the schema.
    pub cause: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Culprit {
    #[error("the answer's schema")]
    Answer,
    #[error("the schema of the strict tool `{0:.100}`")]
    Tool(String),
    /// The schemas fail together, or in the middle of a reply.
    #[error("the request's schemas")]
    Unknown,
}

impl Unenforceable {
    /// After its first line, llguidance lists its grammar.
    fn new(error: impl ToString) -> Self {
        let cause = error.to_string().lines().next().unwrap_or_default().chars().take(300).collect();
        Self { culprit: Culprit::Unknown, cause }
    }

    fn of_gaps(schema: &Schema) -> Result<(), Self> {
        match schema.gaps.first() {
            None => Ok(()),
            Some(&"oneOf") => {
                Err(Self::new("the branches of a `oneOf` may overlap, which `anyOf` would allow"))
            }
            Some(keyword) => Err(Self::new(format_args!("no grammar can hold a value to its `{keyword}`"))),
        }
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

    /// The answer and the strict tools get their schemas, or an error. Any other tool gets as much of its
    /// schema as can be enforced.
    pub fn constraint(&self, shape: &Shape) -> Result<Constraint, Unenforceable> {
        check_promises(shape, |schema, _| Unenforceable::of_gaps(schema))?;
        if let Ok(constraint) = self.compile(shape, Rigour::Exact) {
            return Ok(constraint);
        }
        check_promises(shape, |_, alone| self.compile(alone, Rigour::Exact).map(drop))?;
        let is_sound = |lark: String| self.start(lark).is_ok();
        self.compile(shape, Rigour::Tested(&is_sound)).or_else(|_| self.compile(shape, Rigour::Free))
    }

    fn compile(&self, shape: &Shape, rigour: Rigour) -> Result<Constraint, Unenforceable> {
        let lark = shape.lark(rigour).map_err(Unenforceable::new)?;
        let matcher = self.start(lark.text)?;
        if lark.is_loosened {
            log::warn!("a tool's schema cannot be enforced in full; mark the tool as strict to see why");
        }
        Ok(Constraint { matcher, end_think: self.end_think.filter(|_| shape.reasoning == Reasoning::Open) })
    }

    /// Some faults show only with the first mask.
    fn start(&self, lark: String) -> Result<Matcher, Unenforceable> {
        let mut matcher = Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(lark)));
        matcher.compute_mask_or_eos().map_err(Unenforceable::new)?;
        Ok(matcher)
    }
}

/// Runs `check` on each schema that is promised, with a shape of that alone, and blames the first that fails.
fn check_promises(
    shape: &Shape,
    check: impl Fn(&Schema, &Shape) -> Result<(), Unenforceable>,
) -> Result<(), Unenforceable> {
    let bare = Shape { reasoning: Reasoning::Closed, answer: None, calls: None, ..*shape };
    if let Some(schema) = shape.answer {
        check(schema, &Shape { answer: Some(schema), ..bare })
            .map_err(|error| Unenforceable { culprit: Culprit::Answer, ..error })?;
    }
    for tool in shape.calls.iter().flat_map(|calls| calls.tools).filter(|tool| tool.is_strict) {
        let calls = Calls { tools: std::slice::from_ref(tool), is_required: true, is_single: true };
        check(&tool.parameters, &Shape { calls: Some(calls), ..bare })
            .map_err(|error| Unenforceable { culprit: Culprit::Tool(tool.name.clone()), ..error })?;
    }
    Ok(())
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
