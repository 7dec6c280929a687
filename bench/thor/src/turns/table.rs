//! The times of the thousands of steps in a replay, from the replays of a few dozen.
//!
//! All are replayed after the workload's mean context. Only attention depends on that, and it is scaled by its keys.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use eitri_ir::step::{MAX_TREE_ROWS, Snapshot, Step};
use eitri_ir::{DRAFT, STEP};
use rayon::prelude::*;

use crate::constants::Constants;
use crate::profile::chain;
use crate::steps::{Kind, Machine, StepReplay, Times};

pub const CONTEXT: usize = 13_500;
/// A prefill's time is interpolated between those of these chunks. They avoid whole tiles, which would flatter it.
const CHUNKS: [usize; 12] = [65, 85, 110, 145, 190, 245, 320, 415, 540, 750, 1200, 2048];
/// A shorter step takes what the first one of its class took. A class has this many sizes.
const CLASS_ROWS: usize = 4;

/// What sets a class of short steps apart.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Class {
    is_draft: bool,
    is_tree: bool,
    size: usize,
}

pub struct Table {
    pub machine: Arc<Machine>,
    pub constants: Constants,
    /// For each chunk, the model's times and the MTP layer's.
    chunks: Mutex<HashMap<usize, [Times; 2]>>,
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

    /// The model's tree includes its commit.
    pub fn time(&self, is_draft: bool, step: &Step) -> Result<Times> {
        let rows = step.rows.len();
        let mut times =
            if rows > MAX_TREE_ROWS { self.long(is_draft, rows)? } else { self.short(is_draft, step)? };
        times.0[Kind::Attention as usize] *= (step.committed + rows / 2) as f64 / (CONTEXT + rows / 2) as f64;
        if step.picked().next().is_none() {
            times.0[Kind::Head as usize] = 0.0;
        }
        Ok(times)
    }

    fn long(&self, is_draft: bool, rows: usize) -> Result<Times> {
        let above = CHUNKS.partition_point(|&chunk| chunk < rows).clamp(1, CHUNKS.len() - 1);
        let [low, high] = [CHUNKS[above - 1], CHUNKS[above]];
        let share = (rows - low) as f64 / (high - low) as f64;
        let entry = usize::from(is_draft);
        Ok(self.chunk(low)?[entry] * (1.0 - share) + self.chunk(high)?[entry] * share)
    }

    /// A turn's prefill takes one snapshot, near its end.
    fn chunk(&self, rows: usize) -> Result<[Times; 2]> {
        remembered(&self.chunks, rows, || {
            let step =
                Step { snapshots: vec![Snapshot { row: rows as u32 - 5, slot: 1 }], ..chain(rows, CONTEXT) };
            let mut replay = StepReplay::new(&self.machine, &step, 1, self.constants);
            Ok([replay.times(STEP)?, replay.times(DRAFT)?])
        })
    }

    fn short(&self, is_draft: bool, step: &Step) -> Result<Times> {
        let rows = step.rows.len();
        let class = Class {
            is_draft,
            is_tree: step.is_tree,
            size: if rows == 1 { 0 } else { rows.div_ceil(CLASS_ROWS) },
        };
        remembered(&self.classes, class, || {
            let mut sample = Step { committed: CONTEXT, ..step.clone() };
            sample.rows[rows - 1].wants_logits = true;
            StepReplay::new(&self.machine, &sample, 1, self.constants).times(if is_draft {
                DRAFT
            } else {
                STEP
            })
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
