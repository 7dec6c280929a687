//! Checks that a step stays within the states, and writes the descriptor that kernels read.

use anyhow::{Context, Result, anyhow, ensure};
use eitri_ir::Extent;
use eitri_ir::artifact::StateLayout;
use eitri_ir::image::Coordinates;
use eitri_ir::step::{Descriptor, MAX_TREE_ROWS, PAGE_TOKENS, Segment};

use super::{Part, Program, count_rows};

const WORD: usize = size_of::<u32>();

/// The descriptor comes first, then the segments, their page tables, and the rows' coordinates.
pub(super) fn descriptor_bytes(segments: usize, pages: usize, rows: usize) -> usize {
    size_of::<Descriptor>() + segments * size_of::<Segment>() + pages * WORD + rows * size_of::<Coordinates>()
}

impl Program {
    /// It also chooses the plan.
    pub(super) fn describe(&mut self, parts: &[Part]) -> Result<()> {
        self.commits.forget_step();
        self.results.fill(0..0);
        self.check_forest(parts)?;
        let mut all_pages = 0;
        for &part in parts {
            self.check_part(part)?;
            all_pages += self.pages_of(part)?.len();
        }
        let rows = count_rows(parts, Extent::Rows);
        let plan = self.entry.plans.iter().position(|plan| rows <= plan.max_rows);
        self.last_plan = plan.context("the artifact has no plan for this many rows")?;

        let can_restore = self.restore.is_none_or(|restore| restore.can_fold_into(parts));
        if !can_restore || !self.commits.can_fold_into(parts, self.plan().max_rows) {
            self.settle()?;
        }

        self.executor.resize_descriptor(descriptor_bytes(parts.len(), all_pages, rows));
        self.header().clear();
        self.header().log_half = self.commits.next_log_half();
        let mut page_table = descriptor_bytes(parts.len(), 0, 0);
        for (index, &part) in parts.iter().enumerate() {
            let first_kv_index = self.entry.first_kv_index;
            let slot = part.sequence.slot;
            let restore = self.restore.filter(|restore| restore.slot == slot);
            let segment = Segment {
                state_slot: slot as u32,
                source_slot: restore.map_or(slot, |restore| restore.source) as u32,
                page_table: page_table as u64,
                pending: self.commits.pending_rows(slot),
                ..self.header().push(part.step, first_kv_index)
            };
            let pages: &[u8] = bytemuck::cast_slice(self.pages_of(part)?);
            let bytes = self.executor.descriptor();
            bytes[descriptor_bytes(index, 0, 0)..][..size_of::<Segment>()]
                .copy_from_slice(bytemuck::bytes_of(&segment));
            bytes[page_table..][..pages.len()].copy_from_slice(pages);
            page_table += pages.len();
        }
        self.write_coordinates(parts, page_table);
        Ok(())
    }

    /// They follow from each row's position, so that drafts and forests carry the offset after an image too.
    fn write_coordinates(&mut self, parts: &[Part], offset: usize) {
        self.header().coordinates = offset as u32;
        self.has_image_rows = false;
        let images_of_rows =
            parts.iter().flat_map(|part| part.step.rows.iter().map(|_| part.sequence.images));
        for (row, images) in images_of_rows.enumerate() {
            let coordinates = Coordinates::at(self.header().positions[row] as usize, images);
            self.has_image_rows |= coordinates.is_image != 0;
            let bytes = bytemuck::bytes_of(&coordinates);
            self.executor.descriptor()[offset + row * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
        }
    }

    pub(super) fn header(&mut self) -> &mut Descriptor {
        bytemuck::from_bytes_mut(&mut self.executor.descriptor()[..size_of::<Descriptor>()])
    }

    fn check_forest(&self, parts: &[Part]) -> Result<()> {
        let most = self.max_sequences();
        ensure!((1..=most).contains(&parts.len()), "a step takes 1 to {most} sequences");
        ensure!(
            parts.len() == 1 || count_rows(parts, Extent::Rows) <= MAX_TREE_ROWS,
            "a forest has at most {MAX_TREE_ROWS} rows"
        );
        for (index, part) in parts.iter().enumerate() {
            let slot = part.sequence.slot;
            ensure!(
                parts[..index].iter().all(|earlier| earlier.sequence.slot != slot),
                "two sequences have the state slot {slot}"
            );
            for snapshot in parts.iter().flat_map(|part| &part.step.snapshots) {
                ensure!(snapshot.slot as usize != slot, "a snapshot cannot go to a sequence's own slot");
            }
        }
        Ok(())
    }

    fn check_part(&self, Part { sequence, step }: Part) -> Result<()> {
        step.check().map_err(|reason| anyhow!("the step is not valid: {reason}"))?;
        ensure!(
            step.rows.iter().all(|row| (row.token as usize) < self.vocabulary),
            "a token is outside the vocabulary"
        );
        self.check_slot(sequence.slot)?;
        step.snapshots.iter().try_for_each(|snapshot| self.check_slot(snapshot.slot as usize))
    }

    /// The pages that a step reads or writes.
    fn pages_of<'a>(&self, Part { sequence, step }: Part<'a>) -> Result<&'a [u32]> {
        let end = self.entry.first_kv_index + step.committed + step.rows.len();
        let is_paged = self.entry.states.iter().any(|layout| matches!(layout, StateLayout::Paged { .. }));
        let needed = if is_paged { end.div_ceil(PAGE_TOKENS) } else { 0 };
        let pool = self.capacity.pages;
        let are_in_pool = |pages: &&[u32]| needed <= pool && pages.iter().all(|&page| (page as usize) < pool);
        let pages = sequence.pages.get(..needed).filter(are_in_pool);
        pages.with_context(|| format!("the step needs {needed} pages from a pool of {pool}"))
    }
}
