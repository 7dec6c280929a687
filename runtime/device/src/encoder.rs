//! A vision tower, loaded on any device. It takes an image one launch at a time, so that other work can come between.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use eitri_ir::artifact::{Entry, Launch, Plan, Port};
use eitri_ir::image::ImageSize;
use eitri_ir::step::Descriptor;

use crate::backend::Executor;

/// So many rows of an input are in the host's memory at a time.
const STAGED_ROWS: usize = 256;

pub struct Encoder {
    executor: Box<dyn Executor>,
    plan: Plan,
    /// The patches of the image at hand.
    patches: usize,
    launches_done: usize,
}

impl Encoder {
    /// Takes the smallest plan for `max_patches`. An executor runs whole plans, so it gets each launch as one.
    pub(crate) fn load(
        entry: &Entry,
        max_patches: usize,
        executor_for: impl FnOnce(&Entry) -> Result<Box<dyn Executor>>,
    ) -> Result<Self> {
        let mut entry = entry.for_rows(max_patches);
        let plan = entry.plans.remove(0);
        let empty = Plan { launches: vec![], ..plan.clone() };
        let alone = |launch: &Launch| Plan { launches: vec![launch.clone()], ..empty.clone() };
        entry.plans = plan.launches.iter().map(alone).collect();
        Ok(Self { executor: executor_for(&entry)?, patches: 0, launches_done: plan.launches.len(), plan })
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Drops any image that is under way, and takes another. `fill(input, row, numbers)` writes a row of an input.
    pub fn start(&mut self, size: ImageSize, mut fill: impl FnMut(usize, usize, &mut [f32])) -> Result<()> {
        let most = self.plan.max_rows;
        ensure!((1..=most).contains(&size.patches()), "an image has 1 to {most} patches");
        self.patches = size.patches();
        self.launches_done = 0;
        self.executor.resize_descriptor(size_of::<Descriptor>());
        let descriptor: &mut Descriptor =
            bytemuck::from_bytes_mut(&mut self.executor.descriptor()[..size_of::<Descriptor>()]);
        descriptor.describe_image(size);

        for (index, port) in self.plan.inputs.iter().enumerate() {
            let rows = port.extent.count(self.patches, 0);
            let stride = port.row_bytes / size_of::<f32>();
            let mut staged = vec![0.0; STAGED_ROWS * stride];
            for first in (0..rows).step_by(STAGED_ROWS) {
                let staged = &mut staged[..STAGED_ROWS.min(rows - first) * stride];
                for (row, numbers) in (first..).zip(staged.chunks_mut(stride)) {
                    fill(index, row, &mut numbers[..port.words]);
                }
                self.executor
                    .write_arena(port.offset + first * port.row_bytes, bytemuck::cast_slice(staged))?;
            }
        }
        Ok(())
    }

    pub fn is_done(&self) -> bool {
        self.launches_done == self.plan.launches.len()
    }

    /// Runs the next launch, and waits for it.
    pub fn advance(&mut self) -> Result<()> {
        ensure!(!self.is_done(), "the tower has no image under way");
        let launch = self.launches_done;
        self.launches_done += 1;
        let wanted = if self.is_done() { &self.plan.outputs[..] } else { &[] };
        let results: Vec<Range<usize>> = wanted.iter().map(|port| self.range_of(port)).collect();
        self.executor.run(launch, Some(&results), None, &[])
    }

    /// Runs all the launches that are left.
    pub fn finish(&mut self) -> Result<()> {
        while !self.is_done() {
            self.advance()?;
        }
        Ok(())
    }

    /// The rows of one result, once the image is done.
    pub fn output(&self, index: usize) -> impl Iterator<Item = &[f32]> {
        let port = &self.plan.outputs[index];
        let rows = self.executor.result(index, self.range_of(port)).chunks(port.row_bytes);
        rows.map(|row| &bytemuck::cast_slice(row)[..port.words])
    }

    fn range_of(&self, port: &Port) -> Range<usize> {
        port.offset..port.offset + port.extent.count(self.patches, 0) * port.row_bytes
    }

    /// Runs the image that has just been started, and gives each launch's time. It has no results.
    pub fn time_launches(&mut self) -> Result<Vec<Duration>> {
        self.launches_done = self.plan.launches.len();
        self.plan.launches.iter().map(|launch| self.executor.time(launch, 1)).collect()
    }

    /// While it is watched, an error has its [`crate::FailedKernel`].
    pub(crate) fn watch(&mut self, is_watched: bool) {
        self.executor.watch(is_watched);
    }
}
