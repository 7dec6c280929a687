//! Requests that arrive and leave at random, each of which must get what it gets alone.

use eitri_api::{AnswerSchema, Input, Job, Turn};
use eitri_chat::grammar::Constraint;
use eitri_engine::{Finish, Forest, Model, Outcome, Request, Scheduler};
use rand::RngExt;
use serde_json::json;

use crate::engines::{Drawn, Recorder, Served, ids};
use crate::histories::Histories;

/// One request of a crowd.
pub struct Visit {
    pub request: Request,
    /// The tick before which it arrives.
    pub arrival: usize,
    /// The ticks after which its client leaves.
    pub patience: usize,
}

impl Visit {
    pub fn at(arrival: usize, request: Request) -> Self {
        Self { request, arrival, patience: usize::MAX }
    }
}

/// What became of a visit.
pub struct Seen {
    pub drawn: Drawn,
    pub outcome: Outcome,
    pub first_token_tick: usize,
    pub last_tick: usize,
}

/// Runs visits, which are in the order of their arrival, and audits the cache after every tick. It returns what
/// each saw, and each tick's forest.
pub fn run(served: &mut Served, visits: &[Visit]) -> (Vec<Seen>, Vec<Option<Forest>>) {
    let mut scheduler = Scheduler::new(&mut served.engine);
    let mut arriving = visits.iter().enumerate().peekable();
    let mut seen = vec![];
    let mut forests = vec![];
    while seen.len() < visits.len() {
        let now = forests.len();
        assert!(now < 100_000, "a request starves");
        while let Some((index, visit)) = arriving.next_if(|(_, visit)| visit.arrival <= now) {
            scheduler.submit(visit.request.clone(), Recorder::new(index, visit.patience));
        }
        let tick = scheduler.tick();
        assert!(scheduler.is_balanced(), "a page or a slot leaked in tick {now}");
        forests.push(tick.forest);
        for ended in tick.ended {
            let Recorder { index, drawn, ticks_to_first_token, .. } = ended.listener;
            let outcome = ended.result.unwrap();
            assert_eq!(outcome.reply_tokens, drawn.len());
            let first_token_tick = visits[index].arrival + ticks_to_first_token;
            seen.push((index, Seen { drawn, outcome, first_token_tick, last_tick: now }));
        }
    }
    assert!(scheduler.is_idle());
    while scheduler.save_a_little() {}
    seen.sort_by_key(|&(index, _)| index);
    (seen.into_iter().map(|(_, seen)| seen).collect(), forests)
}

/// Visits, with what each gets from an engine that has nothing else.
pub struct Crowd {
    pub visits: Vec<Visit>,
    expected: Vec<(Drawn, Finish)>,
}

/// These show that a crowd has exercised what it is meant to.
#[derive(Debug)]
pub struct Totals {
    pub cached: usize,
    pub from_disk: usize,
    pub accepted: usize,
    pub set_aside: usize,
    pub cancelled: usize,
    /// The most requests in one step.
    pub widest: usize,
}

impl Crowd {
    /// The requests extend, edit and repeat a few conversations. `cold` must have no cache.
    pub fn new(cold: &mut Served, seed: u64, count: usize) -> Self {
        let mut histories = Histories::new(seed, cold.model.context);
        let grammar = grammar(&cold.model);
        let mut crowd = Self { visits: vec![], expected: vec![] };
        let mut arrival = 0;
        for _ in 0..count {
            let mut request = histories.next_request();
            let random = &mut histories.random;
            request.constraint = random.random_bool(0.15).then(|| grammar.clone());
            // Long replies outgrow the pages that they were promised.
            if random.random_bool(0.3) {
                request.max_tokens = Some(random.random_range(1..cold.model.context));
                request.ignore_eos = true;
            }
            arrival += if random.random_bool(0.5) { 0 } else { random.random_range(1..30) };
            let patience = if random.random_bool(0.15) { random.random_range(0..40) } else { usize::MAX };

            let (drawn, outcome) = cold.ask(&request);
            assert_eq!(outcome.cached_tokens, 0);
            histories.answer(ids(&drawn));
            crowd.expected.push((drawn, outcome.finish));
            crowd.visits.push(Visit { request, arrival, patience });
        }
        crowd
    }

    /// Tokens and log-probabilities must be the same, bit for bit.
    pub fn check(&self, served: &mut Served, flags: &str) -> Totals {
        let (seen, forests) = run(served, &self.visits);
        for (index, (Seen { drawn, outcome, .. }, (expected, finish))) in
            seen.iter().zip(&self.expected).enumerate()
        {
            let is_cut = outcome.finish == Finish::Cancelled && self.visits[index].patience < usize::MAX;
            let len = if is_cut { drawn.len() } else { expected.len() };
            assert_eq!(drawn[..], expected[..len], "request {index} with `{flags}`");
            assert!(is_cut || outcome.finish == *finish, "request {index} with `{flags}`");
        }
        let total = |count: fn(&Outcome) -> usize| seen.iter().map(|one| count(&one.outcome)).sum();
        Totals {
            cached: total(|outcome| outcome.cached_tokens),
            from_disk: total(|outcome| outcome.disk_tokens),
            accepted: total(|outcome| outcome.accepted_tokens),
            set_aside: total(|outcome| outcome.times_set_aside),
            cancelled: total(|outcome| usize::from(outcome.finish == Finish::Cancelled)),
            widest: forests.iter().flatten().map(|forest| forest.requests).max().unwrap_or(0),
        }
    }
}

fn grammar(model: &Model) -> Constraint {
    let schema = json!({ "properties": { "command": { "type": "string" }, "tries": { "type": "integer" } }, "required": ["command"] });
    let sampling = eitri_engine::Sampling::recommended(model.info.sampling, 0.0);
    let answer_schema = Some(AnswerSchema { schema, is_strict: true, field: "response_format".into() });
    let turn = Turn { answer_schema, ..Turn::new(Input::Tokens(vec![1]), sampling) };
    Job::prepare(turn, model).unwrap().request.constraint.unwrap()
}
