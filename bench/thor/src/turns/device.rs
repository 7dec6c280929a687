//! A device for the real engine that computes nothing. It answers each step from the script, and moves its clock on
//! by the step's modelled time.
//!
//! A hidden vector carries what the head needs to know: how many guesses it lies beyond the model's last row, and
//! whether all of those were right.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use eitri_device::backend::{Backend, DescriptorWord, Executor, Sizes, WeightBytes, Weights};
use eitri_device::{Direction, RandomFills, Relay, Transfer};
use eitri_ir::DRAFT;
use eitri_ir::artifact::{Entry, Launch, Plan, Port};
use eitri_ir::step::{Descriptor, MAX_TREE_ROWS, Output, Row, Segment, Snapshot, Step};

use super::ledger::{Ledger, Phase};
use super::table::Table;
use super::{Head, Turn};
use crate::constants::HOST_BYTES_PER_SECOND;

/// Besides the transfer itself, the host copies each byte of a step's hidden vectors about twice.
const HOST_COPIES: f64 = 2.0;

#[derive(Default)]
pub struct Progress {
    pub turn: Option<Arc<Turn>>,
    pub ledger: Ledger,
}

pub struct ScriptedDevice {
    table: Arc<Table>,
    head: Head,
    epoch: Instant,
    progress: Mutex<Progress>,
}

impl ScriptedDevice {
    pub fn new(table: Arc<Table>, head: Head) -> Self {
        Self { table, head, epoch: Instant::now(), progress: Mutex::default() }
    }

    pub fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Backend for ScriptedDevice {
    fn name(&self) -> String {
        "a model of Jetson AGX Thor".into()
    }

    fn cache_bytes(&self) -> Option<usize> {
        None
    }

    fn row_cost_prior(&self) -> f32 {
        eitri_device::backend::GPU_ROW_COST_PRIOR
    }

    fn bandwidth(&self) -> Result<f64> {
        Ok(self.table.constants.read_bytes_per_second)
    }

    fn now(&self) -> Instant {
        self.epoch + Duration::from_secs_f64(self.progress().ledger.seconds)
    }

    fn check_room(&self, _: usize, _: &Sizes) -> Result<()> {
        Ok(())
    }

    fn place(&self, _: Box<dyn WeightBytes>) -> Result<Weights> {
        Ok(Weights { address: 0, _memory: Box::new(()) })
    }

    fn place_random(&self, _: &RandomFills) -> Result<Weights> {
        Ok(Weights { address: 0, _memory: Box::new(()) })
    }

    fn relay(&self, bytes: usize) -> Result<Relay> {
        Ok(Relay::new(vec![0u8; bytes]))
    }

    fn waits(&self) -> u64 {
        0
    }

    fn executor(self: Arc<Self>, entry: &Entry, sizes: &Sizes, _: Arc<Weights>) -> Result<Box<dyn Executor>> {
        Ok(Box::new(ScriptedExecutor {
            device: self,
            is_draft: entry.name == DRAFT,
            plans: entry.plans.clone(),
            descriptor: vec![0; sizes.descriptor.div_ceil(size_of::<u64>())],
            arena: vec![0.0; sizes.arena / size_of::<f32>()],
            written_bytes: 0,
        }))
    }
}

struct ScriptedExecutor {
    device: Arc<ScriptedDevice>,
    is_draft: bool,
    plans: Vec<Plan>,
    descriptor: Vec<u64>,
    arena: Vec<f32>,
    /// The input that the host has sent for the next step.
    written_bytes: usize,
}

/// The first words of a hidden vector.
#[derive(Clone, Copy)]
struct Hidden {
    depth: usize,
    is_right: bool,
}

impl ScriptedExecutor {
    fn step(&self) -> Result<Step> {
        let (header, rest) =
            bytemuck::cast_slice::<u64, u8>(&self.descriptor).split_at(size_of::<Descriptor>());
        let header: &Descriptor = bytemuck::from_bytes(header);
        let segment: &Segment = bytemuck::from_bytes(&rest[..size_of::<Segment>()]);
        ensure!(header.segment_count == 1, "the replay has one turn at a time");
        let picked = &header.picked[..header.picked_count as usize];
        let row = |index: usize| Row {
            token: header.tokens[index],
            parent: header.parents[index].try_into().ok(),
            wants_logits: picked.contains(&(index as u32)),
        };
        let snapshots: &[Snapshot] = &segment.snapshots[..segment.snapshot_count as usize];
        Ok(Step {
            rows: (0..header.row_count as usize).map(row).collect(),
            committed: header.positions[0] as usize,
            is_tree: segment.is_tree != 0,
            snapshots: snapshots.into(),
        })
    }

    fn row(&mut self, port: Port, row: usize) -> &mut [f32] {
        &mut self.arena[(port.offset + row * port.row_bytes) / size_of::<f32>()..][..port.words]
    }

    /// Writes each row's hidden vector, and the best tokens of those that ask. Results may lie where inputs did.
    fn answer(&mut self, plan: usize, step: &Step, turn: &Turn) {
        let input = self.plans[plan].inputs.first().copied();
        let [hidden_port, top_port] =
            [Output::Hidden, Output::Top].map(|output| self.plans[plan].outputs[output.index()]);
        // The MTP layer's row for a token has the position before that token's.
        let position = |row: usize| {
            step.committed
                + usize::from(input.is_some())
                + if step.is_tree { step.lineage(row).count() - 1 } else { row }
        };
        // No script has the vocabulary's last tokens. One follows the stop, and the others are wrong guesses.
        let spare_token = self.device.table.machine.artifact.manifest.model.vocabulary as u32 - 1;
        let expected = |position: usize| turn.token(position).unwrap_or(spare_token);
        let hidden_of = |row: usize| {
            let Some(port) = input else { return Hidden { depth: 0, is_right: true } };
            let words = self.row(port, row);
            Hidden {
                depth: words[0] as usize + 1,
                is_right: words[1] == 1.0 && step.rows[row].token == expected(position(row)),
            }
        };
        let hiddens: Vec<Hidden> = (0..step.rows.len()).map(hidden_of).collect();
        for (row, hidden) in hiddens.iter().enumerate() {
            self.row(hidden_port, row)[..2]
                .copy_from_slice(&[hidden.depth as f32, f32::from(hidden.is_right)]);
        }
        let head = self.device.head;
        for (index, row) in step.picked().enumerate() {
            let Hidden { depth, is_right } = hiddens[row];
            let next = position(row) + 1;
            let guess = head.guess(turn, next.saturating_sub(turn.prompt.tokens.len()), depth);
            let right_rank = if depth == 0 { Some(0) } else { guess.right_rank.filter(|_| is_right) };
            let words = self.row(top_port, index);
            let ranks = words.len() / 2;
            for rank in 0..ranks {
                let token =
                    if right_rank == Some(rank) { expected(next) } else { spare_token - 1 - rank as u32 };
                words[rank] = f32::from_bits(token);
                words[ranks + rank] = guess.probability(rank).ln();
            }
            words[2 * ranks] = 0.0;
        }
    }

    fn phase(&self, step: &Step, turn: &Turn) -> Phase {
        let is_prompt = step.committed + usize::from(self.is_draft) < turn.prompt.tokens.len();
        match (self.is_draft, is_prompt || step.rows.len() > MAX_TREE_ROWS) {
            (false, false) => Phase::Verify,
            (false, true) => Phase::Prefill,
            (true, false) => Phase::Draft,
            (true, true) => Phase::MtpPrefill,
        }
    }

    fn take_from_relay(&mut self, relay: &[u8], transfers: &[Transfer]) {
        let descriptor = bytemuck::cast_slice_mut(&mut self.descriptor);
        Transfer::copy_in(transfers, relay, descriptor, bytemuck::cast_slice_mut(&mut self.arena));
    }
}

impl Executor for ScriptedExecutor {
    fn descriptor(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.descriptor)
    }

    fn write_arena(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        bytemuck::cast_slice_mut(&mut self.arena)[offset..][..bytes.len()].copy_from_slice(bytes);
        self.written_bytes += bytes.len();
        Ok(())
    }

    fn run(
        &mut self,
        plan: usize,
        results: &[Range<usize>],
        relay: Option<&mut Relay>,
        transfers: &[Transfer],
    ) -> Result<()> {
        let device = self.device.clone();
        let Some(turn) = device.progress().turn.clone() else { bail!("no turn has begun") };
        let mut no_relay = vec![];
        let relay = Relay::buffer::<Vec<u8>>(relay)?.unwrap_or(&mut no_relay);
        self.take_from_relay(relay, transfers);
        let step = self.step()?;
        self.answer(plan, &step, &turn);
        Transfer::copy_out(transfers, bytemuck::cast_slice(&self.arena), relay);

        let constants = device.table.constants;
        let crossing =
            std::mem::take(&mut self.written_bytes) + results.iter().map(Range::len).sum::<usize>();
        let mut host = constants.copying(crossing) + crossing as f64 * HOST_COPIES / HOST_BYTES_PER_SECOND;
        host += transfers.iter().map(|transfer| constants.copying(transfer.len)).sum::<f64>();
        if transfers.iter().all(|transfer| transfer.direction != Direction::OutOfArena) {
            host += constants.host_wait;
        }
        let phase = self.phase(&step, &turn);
        let times = device.table.time(phase.entry(), &step)?;
        let ledger = &mut device.progress().ledger;
        ledger.book_step(phase, &step, times);
        ledger.book_host(phase, host);
        Ok(())
    }

    fn result(&self, _: usize, range: Range<usize>) -> &[u8] {
        &bytemuck::cast_slice(&self.arena)[range]
    }

    /// Its time was booked with the tree's.
    fn commit(&mut self, _: &[DescriptorWord]) -> Result<()> {
        Ok(())
    }

    fn read_state(&mut self, _: usize, _: Range<usize>, _: &mut Vec<u8>) -> Result<()> {
        bail!("the model of Thor holds no state")
    }

    fn write_state(&mut self, _: usize, _: usize, _: &[u8]) -> Result<()> {
        bail!("the model of Thor holds no state")
    }

    fn fill_state(&mut self, _: usize, range: Range<usize>, _: Option<usize>) -> Result<()> {
        self.device
            .progress()
            .ledger
            .book_host(Phase::Server, self.device.table.constants.copying(range.len()));
        Ok(())
    }

    fn time(&mut self, _: &Launch, _: u32) -> Result<Duration> {
        bail!("the model of Thor times whole steps")
    }
}
