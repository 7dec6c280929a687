//! A small copy of some rows of the MTP layer's LM head, packed as the head is.
//!
//! The host keeps an image of it, copies rows into that from the artifact's file, and sends what has changed.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use eitri_ir::SHORTLIST;
use eitri_ir::artifact::{Artifact, Shortlist, Span};
use eitri_ir::layout::WeightLayout;

use crate::device::Device;
use crate::program::{Capacity, Program};

/// Changes that are closer than this are sent as one, since each copy costs microseconds.
const JOINED_GAP: usize = 32 << 10;
const STATE: usize = 0;

pub struct ShortHead {
    pub program: Program,
    artifact: Arc<Artifact>,
    /// Where the whole head lies in the file. An artifact without weights has a head of zeros.
    head: Option<Span>,
    head_layout: WeightLayout,
    layout: WeightLayout,
    image: Vec<u8>,
    unsent: Vec<Range<usize>>,
}

impl ShortHead {
    /// At first each place has the token of its own number.
    pub fn load(
        device: &Device,
        Shortlist { head, layout: head_layout, places }: &Shortlist,
    ) -> Result<Self> {
        let artifact = device.artifact.clone();
        let layout = head_layout.with_rows(*places).context("the artifact's shortlist is of no matrix")?;
        let head =
            artifact.manifest.weights.map(|weights| Span { offset: weights.offset + head.offset, ..*head });
        let mut image = vec![0; layout.bytes()];
        if let Some(head) = head {
            // The places are whole tiles, so they are the start of the head's header and the start of its rest.
            let (head_header, head_rest) = artifact.bytes(head).split_at(head_layout.header_bytes());
            let (header, rest) = image.split_at_mut(layout.header_bytes());
            header.copy_from_slice(&head_header[..header.len()]);
            rest.copy_from_slice(&head_rest[..rest.len()]);
        }
        let mut program = device.program(SHORTLIST, Capacity::STATELESS)?;
        program.write_shared(STATE, 0, &image)?;
        Ok(Self { program, artifact, head, head_layout: head_layout.clone(), layout, image, unsent: vec![] })
    }

    /// Gives a place another token's row, from the next [`ShortHead::send`] on.
    pub fn put(&mut self, place: usize, token: u32) {
        let head = self.head.map(|span| self.artifact.bytes(span));
        for (to, from) in
            self.layout.row_pieces(place).into_iter().zip(self.head_layout.row_pieces(token as usize))
        {
            if let Some(head) = head {
                self.image[to.clone()].copy_from_slice(&head[from]);
            }
            join(&mut self.unsent, to);
        }
        self.program.note_listed(place, token);
        // A reply of one token never calls `send`, so a run of those would grow this list without end. Joined ranges
        // are a gap apart, so joining them at least halves a list of this length.
        if self.unsent.len() > 2 * (self.image.len() / JOINED_GAP + 1) {
            self.unsent = self.take_unsent();
        }
    }

    fn take_unsent(&mut self) -> Vec<Range<usize>> {
        self.unsent.sort_unstable_by_key(|range| range.start);
        let mut ranges = vec![];
        for range in self.unsent.drain(..) {
            join(&mut ranges, range);
        }
        ranges
    }

    pub fn send(&mut self) -> Result<()> {
        self.take_unsent()
            .into_iter()
            .try_for_each(|range| self.program.write_shared(STATE, range.start, &self.image[range]))
    }
}

fn join(ranges: &mut Vec<Range<usize>>, next: Range<usize>) {
    match ranges.last_mut().filter(|last| (last.start..last.end + JOINED_GAP).contains(&next.start)) {
        Some(last) => last.end = last.end.max(next.end),
        None => ranges.push(next),
    }
}
