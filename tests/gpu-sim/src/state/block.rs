//! All that the warps of one block share.

use std::collections::HashMap;

use super::barriers::Barriers;
use super::groups::{Groups, PendingStores};
use super::mbarriers::Mbarriers;
use crate::arch::WARP;
use crate::memory::{Plain, Shared, TensorMemory};
use crate::order::{Clock, Order, Stamp};

pub struct BlockState {
    pub index: u64,
    pub shared: Shared,
    pub tensor: TensorMemory,
    /// Each thread has local memory of its own.
    pub local: Vec<Plain>,
    pub order: Order,
    pub barriers: Barriers,
    pub mbarriers: Mbarriers,
    pub copy_groups: Vec<Groups>,
    pub bulk_groups: Vec<Groups>,
    pub pending_stores: PendingStores,
    /// Each thread's last bulk store.
    pub bulk_stores: HashMap<usize, Stamp>,
    /// What strong writes have released at each generic address.
    pub released: HashMap<u64, Clock>,
    pub strong_shared_writes: u64,
}

impl BlockState {
    pub fn new(index: u64, threads: usize, shared_bytes: usize, local_bytes: usize) -> Self {
        Self {
            index,
            shared: Shared::new(shared_bytes),
            tensor: TensorMemory::default(),
            local: (0..threads).map(|_| Plain::new("local memory", local_bytes)).collect(),
            order: Order::new(threads.div_ceil(WARP)),
            barriers: Barriers::new(threads),
            mbarriers: Mbarriers::default(),
            copy_groups: vec![Groups::default(); threads],
            bulk_groups: vec![Groups::default(); threads],
            pending_stores: PendingStores::default(),
            bulk_stores: HashMap::new(),
            released: HashMap::new(),
            strong_shared_writes: 0,
        }
    }

    /// Counts the changes within the block that could end a spin.
    pub fn events(&self) -> u64 {
        self.mbarriers.phases_ended + self.strong_shared_writes
    }
}
