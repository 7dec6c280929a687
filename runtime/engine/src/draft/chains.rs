//! Runs the MTP layer along its likeliest tokens for all requests, from pass to pass through a relay.

use anyhow::Result;
use eitri_device::{Device, KeptOutput, Links, Relay, RelayOffset, RowLink};
use eitri_ir::step::Output;

use super::mtp::Mtp;
use super::round::Round;

const WORD: usize = size_of::<u32>();

/// For each round, the relay holds the layer's last hidden vector and then the ranked tokens of each pass.
#[derive(Clone, Copy)]
pub struct Layout {
    hidden_words: usize,
    top_words: usize,
    max_passes: usize,
}

impl Layout {
    fn round_bytes(self) -> usize {
        (self.hidden_words + self.max_passes * self.top_words) * WORD
    }

    fn hidden(self, round: usize) -> RelayOffset {
        RelayOffset(round * self.round_bytes())
    }

    /// Where the token of some rank lies that was guessed for `depth`, which counts from 1.
    pub fn token(self, round: usize, depth: usize, rank: usize) -> RelayOffset {
        let words = self.hidden_words + (depth - 1) * self.top_words + rank;
        RelayOffset(round * self.round_bytes() + words * WORD)
    }
}

pub struct Chains {
    pub layout: Layout,
    pub relay: Relay,
    // These three are kept between passes, so that their storage is used again.
    tokens: Vec<RowLink>,
    inputs: Vec<RowLink>,
    kept: Vec<KeptOutput>,
}

impl Chains {
    pub fn new(device: &Device, mtp: &Mtp, max_passes: usize) -> Result<Self> {
        let [hidden_words, top_words] = [Output::Hidden, Output::Top].map(|output| mtp.program.width(output));
        let layout = Layout { hidden_words, top_words, max_passes };
        let relay = device.relay(mtp.program.max_sequences() * layout.round_bytes())?;
        Ok(Self { layout, relay, tokens: vec![], inputs: vec![], kept: vec![] })
    }

    /// Starts the passes that guess down to each round's depth, and waits for none.
    pub fn start(&mut self, mtp: &mut Mtp, rounds: &mut [Round], depths: &[usize]) -> Result<()> {
        mtp.shorten_backlogs(rounds, |index| depths[index] > 0)?;
        mtp.program.want(&[]);
        for depth in 1..=depths.iter().copied().max().unwrap_or(0) {
            mtp.pass.clear(rounds.len());
            self.tokens.clear();
            self.inputs.clear();
            self.kept.clear();
            let guessing = rounds.iter_mut().enumerate().filter(|&(index, _)| depths[index] >= depth);
            // Each round has one row that asks for logits, and after the first pass no other.
            for (picked, (index, round)) in guessing.enumerate() {
                let last_row = if depth == 1 {
                    mtp.pass.add_backlog(index, round.tokens, round.backlog, true);
                    mtp.pass.rows() - 1
                } else {
                    // Token s has the layer's row s - 1. The relay's token replaces the placeholder.
                    let root_row = round.tokens.len() - 2;
                    mtp.pass.steps[index].set_chain(root_row + depth - 1, &[0], true);
                    self.tokens.push(RowLink { row: picked, offset: self.layout.token(index, depth - 1, 0) });
                    self.inputs.push(RowLink { row: picked, offset: self.layout.hidden(index) });
                    picked
                };
                let hidden = RowLink { row: last_row, offset: self.layout.hidden(index) };
                let top = RowLink { row: picked, offset: self.layout.token(index, depth, 0) };
                self.kept.push(KeptOutput { output: Output::Hidden, link: hidden });
                self.kept.push(KeptOutput { output: Output::Top, link: top });
            }
            let links = Links {
                tokens: &self.tokens,
                inputs: &self.inputs,
                kept: &self.kept,
                ..Links::to(&mut self.relay)
            };
            mtp.program.run(&mtp.pass.parts(rounds), &[&mtp.pass.inputs], Some(links))?;
        }
        Ok(())
    }
}
