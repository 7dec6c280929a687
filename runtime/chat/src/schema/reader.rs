//! Resolves references, unions and intersections, with a bound on the work.

use std::cell::Cell;

use serde_json::Value;

use super::work::{MAX_STEPS, Work};
use super::{Case, Kind, list, reference};

/// This ends a cycle of references that passes through no member or item.
const MAX_DEPTH: usize = 64;
pub(super) const CHOICES_PER_STEP: usize = 64;

pub struct Reader<'a> {
    definitions: &'a [Value],
    /// Intersected unions multiply, so a small schema can have very many cases.
    pub work: Work,
    went_too_deep: Cell<bool>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(definitions: &'a [Value]) -> Self {
        Self { definitions, work: Work::up_to(MAX_STEPS), went_too_deep: Cell::new(false) }
    }

    /// Whether something was too involved to resolve, and so was taken to allow anything.
    pub fn has_given_up(&self) -> bool {
        self.work.is_spent() || self.went_too_deep.get()
    }

    /// The ways to fit all of `schemas`.
    pub fn cases(&self, schemas: &[&'a Value]) -> Vec<Case<'a>> {
        schemas.iter().fold(vec![Case::default()], |cases, schema| self.narrow(cases, schema, 0))
    }

    /// The ways to fit both one of `cases` and `schema`.
    pub(super) fn narrow(&self, mut cases: Vec<Case<'a>>, schema: &'a Value, depth: usize) -> Vec<Case<'a>> {
        if *schema == false || cases.is_empty() {
            return vec![];
        }
        let own_choices = cases.len() * list(schema, "enum").len() / CHOICES_PER_STEP;
        if !self.may_go_on(size_of_all(&cases) + own_choices, depth) {
            return cases;
        }
        for case in &mut cases {
            case.parts.push(schema);
        }
        cases.retain(|case| Kind::ALL.into_iter().any(|kind| case.allows(kind)));

        let referred = reference(schema).map(|index| &self.definitions[index]);
        for part in list(schema, "allOf").iter().chain(referred) {
            cases = self.narrow(cases, part, depth + 1);
        }
        for branches in [list(schema, "anyOf"), list(schema, "oneOf")] {
            if !branches.is_empty() && self.may_go_on(branches.len() * size_of_all(&cases), depth) {
                cases = branches
                    .iter()
                    .flat_map(|branch| self.narrow(cases.clone(), branch, depth + 1))
                    .collect();
            }
        }
        cases
    }

    /// Counts the steps that are about to be taken.
    pub(super) fn may_go_on(&self, steps: usize, depth: usize) -> bool {
        if depth > MAX_DEPTH {
            self.went_too_deep.set(true);
        }
        self.work.allows(steps) && depth <= MAX_DEPTH
    }
}

fn size_of_all(cases: &[Case]) -> usize {
    let size = |case: &Case| 1 + case.parts.len() + case.choices().map_or(0, <[_]>::len) / CHOICES_PER_STEP;
    cases.iter().map(size).sum()
}
