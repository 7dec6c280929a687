//! The times of the thousands of steps in a replay, from the replays of a few dozen.
//!
//! All are replayed after the workload's mean context. Only attention depends on that, and it is scaled by its keys.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use eitri_device::Cut;
use eitri_ir::step::{MAX_TREE_ROWS, Snapshot, Step};
use rayon::prelude::*;

use crate::constants::Constants;
use crate::profile::chain;
use crate::steps::{Kind, Machine, StepReplay, Times, Work};

pub const CONTEXT: usize = 13_500;
/// A prefill's time is interpolated between those of these chunks. They avoid whole tiles, which would flatter it.
const CHUNKS: [usize; 12] = [65, 85, 110, 145, 190, 245, 320, 415, 540, 750, 1200, 2048];
/// A shorter step takes what the first one of its class took. A class has this many sizes.
const CLASS_ROWS: usize = 4;

/// What sets a class of short steps apart.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Class {
    work: Work,
    is_tree: bool,
    size: usize,
}

/// The times of one chunk of a prompt. The MTP layer only writes its keys and values.
#[derive(Clone, Copy)]
struct Chunk {
    model: Times,
    mtp: Times,
}

pub struct Table {
    pub machine: Arc<Machine>,
    pub constants: Constants,
    chunks: Mutex<HashMap<usize, Chunk>>,
    classes: Mutex<HashMap<Class, Times>>,
}

impl Table {
    pub fn new(machine: Arc<Machine>, constants: Constants) -> Self {
        Self { machine, constants, chunks: Mutex::default(), classes: Mutex::default() }
    }

    /// Replays all the chunks side by side, rather than each when it is first needed.
    pub fn prepare(&self) -> Result<()> {
        CHUNKS.iter().rev().par_bridge().try_for_each(|&rows| self.chunk(rows).map(drop))
    }

    pub fn time(&self, work: Work, step: &Step) -> Result<Times> {
        let rows = step.rows.len();
        let mut times = if rows > MAX_TREE_ROWS { self.long(work, rows)? } else { self.short(work, step)? };
        times[Kind::Attention] *= (step.committed + rows / 2) as f64 / (CONTEXT + rows / 2) as f64;
        if step.picked().next().is_none() {
            times[Kind::Head] = 0.0;
        }
        Ok(times)
    }

    fn long(&self, work: Work, rows: usize) -> Result<Times> {
        let above = CHUNKS.partition_point(|&chunk| chunk < rows).clamp(1, CHUNKS.len() - 1);
        let [low, high] = [CHUNKS[above - 1], CHUNKS[above]];
        let share = (rows - low) as f64 / (high - low) as f64;
        let own = |chunk: Chunk| if work == Work::Model { chunk.model } else { chunk.mtp };
        Ok(own(self.chunk(low)?) * (1.0 - share) + own(self.chunk(high)?) * share)
    }

    /// A turn's prefill takes one snapshot, near its end.
    fn chunk(&self, rows: usize) -> Result<Chunk> {
        remembered(&self.chunks, rows, || {
            let step =
                Step { snapshots: vec![Snapshot { row: rows as u32 - 5, slot: 1 }], ..chain(rows, CONTEXT) };
            let mut replay = StepReplay::new(&self.machine, &step, 1, self.constants);
            Ok(Chunk { model: replay.times(Work::Model)?, mtp: replay.times(Work::Mtp(Cut::AfterStates))? })
        })
    }

    fn short(&self, work: Work, step: &Step) -> Result<Times> {
        let rows = step.rows.len();
        let class = Class {
            work,
            is_tree: step.is_tree,
            size: if rows == 1 { 0 } else { rows.div_ceil(CLASS_ROWS) },
        };
        remembered(&self.classes, class, || {
            let mut sample = Step { committed: CONTEXT, ..step.clone() };
            sample.rows[rows - 1].wants_logits |= work == Work::Model;
            StepReplay::new(&self.machine, &sample, 1, self.constants).times(work)
        })
    }
}

fn remembered<K: Eq + std::hash::Hash, V: Copy>(
    known: &Mutex<HashMap<K, V>>,
    key: K,
    find: impl FnOnce() -> Result<V>,
) -> Result<V> {
    let lock = || known.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(&value) = lock().get(&key) {
        return Ok(value);
    }
    let value = find()?;
    lock().insert(key, value);
    Ok(value)
}
