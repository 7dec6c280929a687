//! What is ordered before what within a block, as vector clocks.
//!
//! Each warp counts epochs, and each access is stamped with its agent and epoch. A thread knows,
//! for every agent, the last epoch that is certainly over. Barriers pass that knowledge on. A
//! thread's asynchronous work has agents of its own, which even that thread knows of only by waiting.

use std::fmt;
use std::rc::Rc;

use crate::arch::{WARP, lanes_of};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Agent {
    Thread,
    /// A thread's strong write, and its strong read.
    Atomic,
    AtomicRead,
    /// This is the agent of `cp.async`.
    Copy,
    /// A bulk copy out of shared memory.
    BulkStore,
    /// Bulk copies into shared memory that signal one mbarrier. Its epochs count those copies.
    BulkLoad,
    Mma,
    TensorCopy,
    TensorLoad,
    TensorStore,
}

/// The counts that a clock has for each thread.
#[derive(Clone, Copy)]
enum Track {
    Thread,
    Copy,
    /// These two count threads' accesses and copies as far as a proxy fence has followed them.
    FencedThread,
    FencedCopy,
    BulkStore,
    Tensor,
    TensorLoad,
    TensorStore,
    /// This track has a count for each mbarrier, and not for each thread.
    Barriers,
}

const TRACKS: usize = Track::Barriers as usize;

impl Agent {
    fn track(self) -> Track {
        match self {
            Self::Thread | Self::Atomic | Self::AtomicRead => Track::Thread,
            Self::Copy => Track::Copy,
            Self::BulkStore => Track::BulkStore,
            Self::BulkLoad => Track::Barriers,
            Self::Mma | Self::TensorCopy => Track::Tensor,
            Self::TensorLoad => Track::TensorLoad,
            Self::TensorStore => Track::TensorStore,
        }
    }

    pub fn is_async_proxy(self) -> bool {
        matches!(self, Self::BulkStore | Self::Mma | Self::TensorCopy)
    }

    /// How asynchronous work is waited for.
    pub fn remedy(self) -> Option<&'static str> {
        match self.track() {
            Track::Copy => Some("wait with cp.async.wait_group, then a barrier if that is another thread"),
            Track::BulkStore => {
                Some("wait with cp.async.bulk.wait_group, then a barrier if that is another thread")
            }
            Track::Barriers => Some("wait on its mbarrier"),
            Track::Tensor => Some("wait on the mbarrier of a tcgen05.commit that follows it"),
            Track::TensorLoad | Track::TensorStore => {
                Some("wait with tcgen05.wait, then a barrier if that is another warp")
            }
            _ => None,
        }
    }
}

/// When an access was made, and by whom: the threads, or the mbarrier, `first` plus each of `lanes`.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    pub agent: Agent,
    pub first: u16,
    pub lanes: u32,
    pub epoch: u32,
    pub line: u32,
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let thread = usize::from(self.first) + self.lanes.trailing_zeros() as usize;
        match self.agent.track() {
            Track::Thread => write!(f, "thread {thread}"),
            Track::Copy => write!(f, "the cp.async of thread {thread}"),
            Track::BulkStore | Track::Barriers => write!(f, "the bulk copy"),
            _ => write!(f, "the tcgen05 operation of warp {}", thread / WARP),
        }?;
        write!(f, " at line {}", self.line)
    }
}

#[derive(Clone, Default)]
pub struct Clock(Vec<u32>);

impl Clock {
    pub fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        for (own, &other) in self.0.iter_mut().zip(&other.0) {
            *own = other.max(*own);
        }
    }

    fn get(&self, index: usize) -> u32 {
        self.0.get(index).copied().unwrap_or(0)
    }

    fn raise(&mut self, index: usize, epoch: u32) {
        self.0.resize(self.0.len().max(index + 1), 0);
        self.0[index] = self.0[index].max(epoch);
    }
}

pub struct Order {
    /// What each thread has learnt from others. Threads that learnt together share a clock.
    learnt: Vec<Rc<Clock>>,
    /// What each thread knows of its own agents.
    own: Vec<[u32; TRACKS]>,
    epochs: Vec<u32>,
    /// For each warp, the last epochs of its threads and of their copies that the whole block knows of.
    /// Most accesses meet only such old ones, so this saves asking the clocks about each lane.
    settled: Vec<Settled>,
}

#[derive(Clone, Copy, Default)]
struct Settled {
    threads: u32,
    copies: u32,
}

impl Order {
    pub fn new(warps: usize) -> Self {
        let nothing = Rc::new(Clock::default());
        let mut own = [0; TRACKS];
        own[Track::Thread as usize] = u32::MAX;
        Self {
            learnt: (0..warps * WARP).map(|_| nothing.clone()).collect(),
            own: vec![own; warps * WARP],
            epochs: vec![1; warps],
            settled: vec![Settled::default(); warps],
        }
    }

    /// The stamp of an access that `thread` makes or starts now.
    #[inline]
    pub fn stamp(&self, agent: Agent, thread: usize, line: u32) -> Stamp {
        let first = (thread / WARP * WARP) as u16;
        Stamp { agent, first, lanes: 1 << (thread % WARP), epoch: self.epochs[thread / WARP], line }
    }

    #[inline(always)]
    pub fn knows(&self, thread: usize, stamp: Stamp) -> bool {
        self.is_settled(stamp) || self.knows_on(thread, stamp.agent.track(), stamp)
    }

    /// Whether every thread that is still running is sure to know of an access.
    #[inline(always)]
    pub fn is_settled(&self, stamp: Stamp) -> bool {
        let warp = usize::from(stamp.first) / WARP;
        match stamp.agent {
            Agent::Thread => stamp.epoch <= self.settled[warp].threads,
            Agent::Copy => stamp.epoch <= self.settled[warp].copies,
            _ => false,
        }
    }

    /// Notes a clock that every thread which is still running has learnt.
    pub fn settle(&mut self, clock: &Clock) {
        for warp in 0..self.settled.len() {
            let oldest = |track: Track| {
                let first = self.index(track, warp * WARP);
                let epochs = clock.0.get(first..first + WARP).unwrap_or_default();
                epochs.iter().copied().min().unwrap_or(0)
            };
            self.settled[warp] = Settled { threads: oldest(Track::Thread), copies: oldest(Track::Copy) };
        }
    }

    /// Whether a write that `thread` knows of is also visible to the async proxy.
    #[inline]
    pub fn has_fenced(&self, thread: usize, write: Stamp) -> bool {
        match write.agent.track() {
            Track::Thread => self.knows_on(thread, Track::FencedThread, write),
            Track::Copy => self.knows_on(thread, Track::FencedCopy, write),
            _ => true,
        }
    }

    #[inline]
    fn knows_on(&self, thread: usize, track: Track, stamp: Stamp) -> bool {
        lanes_of(stamp.lanes).all(|lane| {
            let agent = usize::from(stamp.first) + lane;
            self.learnt[thread].get(self.index(track, agent)) >= stamp.epoch
                || (self.owner(track, thread) == agent
                    && self.own[thread].get(track as usize).is_some_and(|&own| own >= stamp.epoch))
        })
    }

    pub fn anyone_knows(&self, stamp: Stamp) -> bool {
        (0..self.own.len()).any(|thread| self.knows(thread, stamp))
    }

    /// Tensor memory is loaded and stored by whole warps, in the name of their first threads.
    fn owner(&self, track: Track, thread: usize) -> usize {
        if matches!(track, Track::TensorLoad | Track::TensorStore) { thread / WARP * WARP } else { thread }
    }

    fn index(&self, track: Track, agent: usize) -> usize {
        track as usize * self.own.len() + agent
    }

    /// Ends a warp's epoch, and returns it.
    pub fn end_epoch(&mut self, warp: usize) -> u32 {
        self.epochs[warp] += 1;
        self.epochs[warp] - 1
    }

    /// The thread has waited for its agent's work up to `epoch`.
    pub fn complete(&mut self, thread: usize, agent: Agent, epoch: u32) {
        let own = &mut self.own[thread][agent.track() as usize];
        *own = epoch.max(*own);
    }

    /// A clock that says only that the work up to `stamp` is over.
    pub fn completion(&self, stamp: Stamp) -> Clock {
        let mut clock = Clock::default();
        for lane in lanes_of(stamp.lanes) {
            clock.raise(self.index(stamp.agent.track(), usize::from(stamp.first) + lane), stamp.epoch);
        }
        clock
    }

    /// Adds all that some lanes have done and know to `clock`.
    pub fn release(&mut self, warp: usize, lanes: u32, clock: &mut Clock) {
        const OWN: [Track; TRACKS] = [
            Track::Thread,
            Track::Copy,
            Track::FencedThread,
            Track::FencedCopy,
            Track::BulkStore,
            Track::Tensor,
            Track::TensorLoad,
            Track::TensorStore,
        ];
        let epoch = self.end_epoch(warp);
        let mut last = std::ptr::null();
        for thread in lanes_of(lanes).map(|lane| warp * WARP + lane) {
            if std::mem::replace(&mut last, Rc::as_ptr(&self.learnt[thread])) != last {
                clock.join(&self.learnt[thread]);
            }
            for (track, own) in OWN.into_iter().zip(self.own[thread]).filter(|&(_, own)| own > 0) {
                clock.raise(self.index(track, self.owner(track, thread)), own.min(epoch));
            }
        }
    }

    pub fn acquire(&mut self, warp: usize, lanes: u32, clock: &Clock) {
        self.revise(warp, lanes, |learnt| learnt.join(clock));
    }

    /// Does what [`Order::acquire`] does, for a clock that these lanes released into. Such a clock covers
    /// their own, so they can share it.
    pub fn adopt(&mut self, warp: usize, lanes: u32, clock: &Rc<Clock>) {
        for lane in lanes_of(lanes) {
            self.learnt[warp * WARP + lane] = clock.clone();
        }
    }

    /// Lets some lanes of a warp know all that each of them knows.
    pub fn synchronise(&mut self, warp: usize, lanes: u32) {
        let mut clock = Clock::default();
        self.release(warp, lanes, &mut clock);
        self.adopt(warp, lanes, &Rc::new(clock));
    }

    /// Makes every write that these lanes know of visible to the async proxy.
    pub fn fence_proxy(&mut self, warp: usize, lanes: u32) {
        const FENCED: [(Track, Track); 2] =
            [(Track::Thread, Track::FencedThread), (Track::Copy, Track::FencedCopy)];
        let epoch = self.end_epoch(warp);
        let threads = self.own.len();
        for own in lanes_of(lanes).map(|lane| warp * WARP + lane) {
            for (from, to) in FENCED {
                self.own[own][to as usize] = self.own[own][from as usize].min(epoch);
            }
        }
        self.revise(warp, lanes, |learnt| {
            learnt.0.resize(learnt.0.len().max(TRACKS * threads), 0);
            for (from, to) in FENCED {
                learnt.0.copy_within(
                    from as usize * threads..(from as usize + 1) * threads,
                    to as usize * threads,
                );
            }
        });
    }

    /// Changes what some lanes have learnt, once for each run of lanes that share a clock.
    fn revise(&mut self, warp: usize, lanes: u32, change: impl Fn(&mut Clock)) {
        let mut last: Option<(Rc<Clock>, Rc<Clock>)> = None;
        for lane in lanes_of(lanes) {
            let learnt = &mut self.learnt[warp * WARP + lane];
            let (old, new) = last.take().filter(|(old, _)| Rc::ptr_eq(old, learnt)).unwrap_or_else(|| {
                let mut new = Clock::clone(learnt);
                change(&mut new);
                (learnt.clone(), Rc::new(new))
            });
            *learnt = new.clone();
            last = Some((old, new));
        }
    }
}
