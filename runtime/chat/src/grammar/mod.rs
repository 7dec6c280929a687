//! Holds a reply to a grammar, with llguidance.
//!
//! The grammar masks the logits of each token that is drawn, and never sees a draft. So a tree
//! needs no rollback, and a wrong guess is rejected like any other.

mod arguments;
mod bare;
mod rules;
mod shape;
mod unenforceable;

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use arguments::Rigour;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use rules::MAX_GRAMMAR_STEPS;
pub use shape::{Calls, Shape};
pub use unenforceable::{Culprit, Unenforceable};

use crate::markup::{END_THINK, Reasoning};
use crate::schema::{Schema, Work};
use crate::tokenizer::Tokenizer;

/// The stack of any thread that builds or runs a grammar. llguidance recurses once for each reference and
/// property. Only the part that is used takes memory.
pub const STACK_BYTES: usize = 256 << 20;

/// Each start of a grammar counts as this much beside its text. One that fails may have run into llguidance's limits.
const STEPS_PER_START: usize = 8000;
const STEPS_PER_FAILURE: usize = 30_000;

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
        let in_one_go = |rigour| self.compile(shape, rigour, &Work::up_to(MAX_GRAMMAR_STEPS));
        if let Ok(constraint) = in_one_go(Rigour::Exact) {
            return Ok(constraint);
        }
        // Finding the fault takes a grammar for each schema and then for each value, so those share one bound.
        let search = Work::up_to(2 * MAX_GRAMMAR_STEPS);
        let blamed = check_promises(shape, |_, alone| self.compile(alone, Rigour::Exact, &search).map(drop));
        // The schema with which the work ran out may well be sound.
        if !search.is_spent() {
            blamed?;
        }
        let verdicts = RefCell::new(HashMap::new());
        let is_sound = |lark: String| {
            let try_it = |lark: &String| self.start(lark.clone(), &search).is_ok();
            *verdicts.borrow_mut().entry(lark).or_insert_with_key(try_it)
        };
        self.compile(shape, Rigour::Tested(&is_sound), &search).or_else(|_| in_one_go(Rigour::Free))
    }

    fn compile(&self, shape: &Shape, rigour: Rigour, work: &Work) -> Result<Constraint, Unenforceable> {
        let lark = shape.lark(rigour, work).map_err(Unenforceable::new)?;
        let matcher = self.start(lark.text, work)?;
        if lark.is_loosened {
            log::warn!("a tool's schema cannot be enforced in full; mark the tool as strict to see why");
        }
        Ok(Constraint { matcher, end_think: self.end_think.filter(|_| shape.reasoning == Reasoning::Open) })
    }

    /// Some faults show only with the first mask.
    fn start(&self, lark: String, work: &Work) -> Result<Matcher, Unenforceable> {
        let mut matcher = Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(lark)));
        let started = matcher.compute_mask_or_eos();
        work.count(if started.is_ok() { STEPS_PER_START } else { STEPS_PER_FAILURE });
        started.map(|_| matcher).map_err(Unenforceable::of_llguidance)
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
        self.matcher.compute_mask_or_eos().map_err(Unenforceable::of_llguidance)
    }

    /// Takes the reply's next token, which must be allowed and not a stop token.
    pub fn push(&mut self, token: u32) -> Result<(), Unenforceable> {
        if self.end_think == Some(token) {
            self.end_think = None;
        }
        self.matcher.consume_token(token).map_err(Unenforceable::of_llguidance)
    }
}
