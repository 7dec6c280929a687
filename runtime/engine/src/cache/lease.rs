//! What one running request holds of the cache, and the count of the pages that all of them hold.

use eitri_device::Sequence;
use eitri_ir::image::ImageSpan;

use super::tree::Snapshot;

/// The pages and slots that one running request holds.
pub struct Lease {
    /// How many tokens its state holds so far.
    pub len: usize,
    pub(super) pages: Vec<u32>,
    /// How many further pages it was promised when it began.
    pub(super) promised: usize,
    pub(super) slot: u32,
    /// The snapshots that prefill has taken or will take, each after so many tokens, until they are published.
    pub snapshots: Vec<(usize, Snapshot)>,
    /// The tokens that an earlier snapshot covers, if that one stays worth keeping. A new one saves only the rest.
    pub(super) covered: usize,
    pub images: Vec<ImageSpan>,
}

impl Lease {
    pub fn sequence(&self) -> Sequence<'_> {
        Sequence { pages: &self.pages, slot: self.slot as usize, images: &self.images }
    }
}

/// The copies that bring a new lease's state up to its cached tokens.
#[derive(Default)]
pub struct Restore {
    /// The snapshot's slot, or `None` for the state of no tokens.
    pub slot: Option<usize>,
    pub hidden: Vec<f32>,
    pub page_copy: Option<PageCopy>,
}

/// A lease that resumes inside a page writes to a copy of that page.
#[derive(Clone, Copy)]
pub struct PageCopy {
    pub from: u32,
    pub to: u32,
}

/// The pages that leases hold or were promised. The cache can free any other.
#[derive(PartialEq)]
pub struct Claims {
    holders: Vec<u32>,
    held: usize,
    pub promised: usize,
}

impl Claims {
    pub fn new(pages: usize) -> Self {
        Self { holders: vec![0; pages], held: 0, promised: 0 }
    }

    pub fn is_held(&self, page: u32) -> bool {
        self.holders[page as usize] > 0
    }

    pub fn unclaimed(&self) -> usize {
        self.holders.len() - self.held - self.promised
    }

    pub fn hold(&mut self, page: u32) {
        self.held += usize::from(!self.is_held(page));
        self.holders[page as usize] += 1;
    }

    pub fn release(&mut self, page: u32) {
        self.holders[page as usize] -= 1;
        self.held -= usize::from(!self.is_held(page));
    }
}
