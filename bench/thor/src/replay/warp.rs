//! Where a warp's lanes are in their code, and when the warp may issue next.

use std::collections::VecDeque;

use anyhow::{Context, Result, bail};

use super::arithmetic::Place;
use super::registers::{Mask, Registers};
use crate::memory::Cycle;
use crate::sass::{Flow, Instruction, Op, SCOREBOARDS, Source};

const CONVERGENCE_BARRIERS: usize = 16;

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
pub struct Path {
    pub next: usize,
    pub lanes: Mask,
}

pub struct Warp {
    pub registers: Registers,
    pub place: Place,
    /// Its block's index among those of its SM.
    pub block: usize,
    pub path: Path,
    /// The lanes that took another way and have yet to run, and those that wait for others to join them.
    set_aside: Vec<Path>,
    joining: Vec<Path>,
    live: Mask,
    marks: [Mask; CONVERGENCE_BARRIERS],
    /// When its last instruction lets the next one issue.
    pub ready_at: Cycle,
    pub scoreboards: [Cycle; SCOREBOARDS],
    /// When the copies that it has started will be done, and when each committed group of them will be.
    pub copies_done: Cycle,
    pub copy_groups: VecDeque<Cycle>,
}

impl Warp {
    pub fn new(place: Place, block: usize, lanes: Mask, start: Cycle) -> Self {
        Self {
            registers: Registers::new(),
            place,
            block,
            path: Path { next: 0, lanes },
            set_aside: vec![],
            joining: vec![],
            live: lanes,
            marks: [0; CONVERGENCE_BARRIERS],
            ready_at: start,
            scoreboards: [0; SCOREBOARDS],
            copies_done: 0,
            copy_groups: VecDeque::new(),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.live == 0
    }

    /// When its stall has passed, and the scoreboards that `instruction` waits for are free.
    #[inline]
    pub fn earliest(&self, instruction: &Instruction) -> Cycle {
        let mask = instruction.control.wait_mask;
        if mask == 0 {
            return self.ready_at;
        }
        let awaited = (0..SCOREBOARDS).filter(|index| mask >> index & 1 == 1);
        awaited.map(|index| self.scoreboards[index]).fold(self.ready_at, Cycle::max)
    }

    /// Carries out an instruction that the path has just passed. It says whether the path has gone on as a whole,
    /// rather than jumped or given way to another.
    pub fn steer(&mut self, code: &[Instruction], flow: Flow, active: Mask) -> Result<bool> {
        let instruction = &code[self.path.next - 1];
        let barrier = match instruction.sources.first() {
            Some(&Source::Immediate(index)) => index as usize,
            _ => 0,
        };
        match flow {
            Flow::Branch => return Ok(self.branch(code, instruction)),
            Flow::Mark => self.marks[barrier] = active,
            Flow::Leave => self.marks[barrier] &= !self.registers.where_conditions_hold(instruction, active),
            Flow::Join => return self.join(self.marks[barrier]),
            Flow::JoinWarp | Flow::BlockBarrier => return self.join(self.live),
            Flow::Exit => {
                self.live &= !active;
                self.path.lanes &= !active;
                // Those that waited for these lanes try again.
                self.set_aside
                    .extend(self.joining.drain(..).map(|path| Path { next: path.next - 1, ..path }));
                if self.path.lanes == 0 && self.live != 0 {
                    self.switch()?;
                }
            }
            Flow::Unexpected => bail!("the replay has come to a slow path or a trap"),
        }
        Ok(true)
    }

    /// A branch that depends on the model's numbers is taken only to avoid a slow path. So work that may be
    /// skipped is always done.
    fn branch(&mut self, code: &[Instruction], instruction: &Instruction) -> bool {
        let mut jumping = self.path.lanes;
        let mut unsure = 0;
        for &condition in instruction.conditions.iter().chain([&instruction.guard]) {
            let truth = self.registers.truth(condition);
            jumping &= truth.holds | !truth.known;
            unsure |= !truth.known;
        }
        if jumping & unsure != 0 && !leads_to_a_call(&code[self.path.next..]) {
            jumping &= !unsure;
        }
        if jumping == self.path.lanes {
            self.path.next = instruction.target;
        } else if jumping != 0 {
            self.path.lanes &= !jumping;
            self.set_aside.push(Path { next: instruction.target, lanes: jumping });
        }
        jumping == 0
    }

    fn join(&mut self, lanes: Mask) -> Result<bool> {
        let here = self.path.next;
        self.path.lanes |=
            self.joining.extract_if(.., |path| path.next == here).fold(0, |all, path| all | path.lanes);
        let is_whole = lanes & self.live & !self.path.lanes == 0;
        if !is_whole {
            self.joining.push(self.path);
            self.switch()?;
        }
        Ok(is_whole)
    }

    fn switch(&mut self) -> Result<()> {
        self.path = self.set_aside.pop().context("a warp's lanes wait for each other in different places")?;
        Ok(())
    }
}

fn leads_to_a_call(code: &[Instruction]) -> bool {
    let mut steering = code.iter().filter(|instruction| matches!(instruction.op, Op::Flow(_)));
    steering.next().is_some_and(|first| first.op == Op::Flow(Flow::Unexpected))
}
