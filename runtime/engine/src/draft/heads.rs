//! The deferred head: guesses come from a shortlist, and the whole LM head then checks them all in one pass.

use anyhow::Result;
use eitri_device::{Capacity, Device, Links, Part, Program, Relay, RowLink, Sequence, ShortHead};
use eitri_ir::WHOLE_HEAD;
use eitri_ir::artifact::Shortlist;
use eitri_ir::step::{Row, Step, Top};

use super::shortlist::Places;

/// A token that the whole head finds this likely joins the shortlist.
const LISTED_PROBABILITY: f32 = 0.05;

/// One of a head's best tokens.
#[derive(Clone, Copy)]
pub struct Ranked {
    pub token: u32,
    pub probability: f32,
}

/// The tokens of a `top` value, from the best down.
pub fn ranking(top: Top<'_>) -> impl Iterator<Item = Ranked> + Clone {
    // `max` turns NaN into a probability of zero.
    let probabilities = top.logits.iter().map(move |logit| (logit - top.log_sum_exp).exp().max(0.0));
    top.tokens.iter().zip(probabilities).map(|(&token, probability)| Ranked { token, probability })
}

#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    Shortlist,
    Whole,
}

pub struct Heads {
    whole: Program,
    pub short: ShortHead,
    places: Places,
    step: Step,
    /// The last pass's best tokens, row after row.
    ranked: Vec<Ranked>,
}

impl Heads {
    pub fn load(device: &Device, shortlist: &Shortlist) -> Result<Self> {
        Ok(Self {
            whole: device.program(WHOLE_HEAD, Capacity::STATELESS)?,
            short: ShortHead::load(device, shortlist)?,
            places: Places::new(shortlist.places, device.artifact.manifest.model.vocabulary),
            step: Step::default(),
            ranked: vec![],
        })
    }

    pub fn list(&mut self, tokens: &[u32]) {
        self.places.add(tokens, |place, token| self.short.put(place, token));
    }

    /// Gives the best tokens for each hidden vector that `inputs` link to.
    pub fn rank(
        &mut self,
        scope: Scope,
        relay: &mut Relay,
        inputs: &[RowLink],
    ) -> Result<impl Iterator<Item = &[Ranked]>> {
        self.step.rows.clear();
        let row = |index: usize| Row { token: 0, parent: index.checked_sub(1), wants_logits: true };
        self.step.rows.extend((0..inputs.len()).map(row));
        let program = match scope {
            Scope::Shortlist => self.short.send().map(|()| &mut self.short.program)?,
            Scope::Whole => &mut self.whole,
        };
        let part = Part { sequence: Sequence::new(&[], 0), step: &self.step };
        program.run(&[part], &[], Some(Links { inputs, ..Links::to(relay) }))?;

        self.ranked.clear();
        self.ranked.extend(program.output(0).map(Top::from_words).flat_map(ranking));
        match scope {
            Scope::Shortlist => {
                for ranked in &mut self.ranked {
                    ranked.token = self.places.token(ranked.token);
                }
            }
            Scope::Whole => {
                let likely = self.ranked.iter().filter(|ranked| ranked.probability >= LISTED_PROBABILITY);
                self.list(&likely.map(|ranked| ranked.token).collect::<Vec<_>>());
            }
        }
        Ok(self.ranked.chunks(self.ranked.len() / inputs.len()))
    }
}
