//! The groups in which a thread commits and awaits its asynchronous copies.

use std::collections::VecDeque;

use crate::fault::Checked;
use crate::memory::Global;

/// The epochs at which a thread committed the groups that it has yet to wait for.
#[derive(Clone, Default)]
pub struct Groups(VecDeque<u32>);

impl Groups {
    pub fn commit(&mut self, epoch: u32) {
        self.0.push_back(epoch);
    }

    /// The epoch up to which all is done, once at most `pending` groups are not.
    pub fn done_with_pending(&self, pending: usize) -> u32 {
        self.0.len().checked_sub(pending + 1).map_or(0, |index| self.0[index])
    }

    /// Drops the groups before the one committed at `epoch`, which still answers for them.
    pub fn forget_before(&mut self, epoch: u32) {
        self.0.retain(|&committed| committed >= epoch);
    }
}

/// Bulk stores reach global memory only once they are waited for, or when their block ends.
#[derive(Default)]
pub struct PendingStores(Vec<PendingStore>);

pub struct PendingStore {
    pub thread: usize,
    pub epoch: u32,
    pub address: u64,
    pub bytes: Vec<u8>,
}

impl PendingStores {
    pub fn push(&mut self, store: PendingStore) {
        self.0.push(store);
    }

    pub fn land(&mut self, global: &mut Global, is_done: impl Fn(&PendingStore) -> bool) -> Checked<()> {
        for store in self.0.extract_if(.., |store| is_done(store)) {
            global.store(store.address, &store.bytes)?;
        }
        Ok(())
    }
}
