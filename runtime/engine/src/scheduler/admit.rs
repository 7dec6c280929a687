//! When a request may start, and which one gives way when memory runs out.
//!
//! A request starts only once its whole prompt is sure of pages, and none passes one that waits for memory.
//! A reply that outgrows the memory sets the youngest request aside. The pool holds a whole context, so the
//! oldest always goes on, and each request becomes the oldest in its turn.

use eitri_chat::common_prefix;
use eitri_ir::step::MAX_TREE_ROWS;

use super::Scheduler;
use super::task::{Phase, Running, Task};
use crate::cache::{Lease, MIN_SAVING, Restore};
use crate::engine::Engine;
use crate::request::Listener;

impl<L: Listener> Scheduler<'_, L> {
    pub(super) fn admit(&mut self) {
        for one in &mut self.running {
            one.awaited = None;
        }
        let mut index = 0;
        while index < self.waiting.len() && self.running.len() < self.engine.model.parallel {
            if self.awaits_a_prefix(index) {
                index += 1;
                continue;
            }
            self.free_a_slot();
            let task = &self.waiting[index];
            let marks = if self.engine.keeps_prefixes { &task.marks[..] } else { &[] };
            let room = self.room_for(task);
            let symbols = task.symbols(task.tokens.len());
            let Some((lease, restore)) = self.engine.cache.begin(&symbols, marks, room) else { break };
            self.start(index, lease, restore);
        }
        // Publishing a running request's work can fail it.
        self.end_running(Task::is_over);
    }

    /// The tokens that a request needs pages for in its next round.
    pub(super) fn room_for(&self, task: &Task<L>) -> usize {
        self.engine.model.context.min(task.tokens.len() + MAX_TREE_ROWS)
    }

    fn start(&mut self, index: usize, lease: Lease, restore: Restore) {
        let restored = self.engine.restore(lease, restore, &self.waiting[index].images);
        let mut task = self.waiting.remove(index);
        task.enter(Phase::Prefill);
        match restored {
            Ok(state) => {
                let load = self.engine.plan_loading(&task.reusable(), state.lease.len);
                let resumed_at = state.lease.len;
                self.running.push(Running { task, state, load, resumed_at, awaited: None, last_step: 0 });
                self.running.last_mut().expect("one was just added").tell_of_start(self.engine);
            }
            Err(error) => self.ended.push(task.fail(error)),
        }
    }

    /// Has running requests publish what a waiting one can use of their work. It says whether one of them has
    /// yet to compute a further part of its prompt, which is then better waited for than computed twice.
    fn awaits_a_prefix(&mut self, index: usize) -> bool {
        if !self.engine.keeps_prefixes || self.running.is_empty() {
            return false;
        }
        let wanted = &self.waiting[index].reusable();
        let in_memory = self.engine.cache.resumable(wanted);
        let mut cached = self.engine.plan_loading(wanted, in_memory).map_or(in_memory, |load| load.len);
        let mut best_to_come: Option<(usize, &mut Running<L>)> = None;
        for one in &mut self.running {
            let shared = common_prefix(wanted, &one.task.symbols(one.task.prefill_end()));
            if shared < cached + MIN_SAVING {
                continue;
            }
            let offered = self.engine.cache.offer(&mut one.state.lease, shared);
            if offered <= one.state.lease.len {
                if offered > cached {
                    one.publish(self.engine);
                    cached = offered;
                }
            } else if best_to_come.as_ref().is_none_or(|&(best, _)| offered > best) {
                best_to_come = Some((offered, one));
            }
        }
        let Some((offered, one)) = best_to_come.filter(|&(offered, _)| offered >= cached + MIN_SAVING) else {
            return false;
        };
        one.awaited = Some(one.awaited.map_or(offered, |earlier| earlier.min(offered)));
        true
    }

    /// A request's own state comes before other requests' snapshots, and one that has been taken comes before
    /// one that is only planned.
    fn free_a_slot(&mut self) {
        for one in &mut self.running {
            let lease = &one.state.lease;
            if !self.engine.cache.has_slot() && lease.snapshots.iter().any(|&(at, _)| at <= lease.len) {
                one.publish(self.engine);
            }
        }
        for Running { state, .. } in &mut self.running {
            if let Some(&(last, _)) = state.lease.snapshots.last().filter(|_| !self.engine.cache.has_slot()) {
                self.engine.cache.cancel_snapshots(&mut state.lease, |at| at == last);
            }
        }
    }

    /// Gives the youngest request's work to the cache, and has the request wait again. It later resumes from
    /// what is left of that work.
    pub(super) fn set_youngest_aside(&mut self) {
        let youngest = (0..self.running.len()).max_by_key(|&index| self.running[index].task.number);
        let Running { mut task, state, .. } = self.running.remove(youngest.expect("a request is running"));
        task.outcome.times_set_aside += 1;
        match self.engine.keep(state, &task.tokens) {
            Ok(()) => {
                let place = self.waiting.partition_point(|other| other.number < task.number);
                self.waiting.insert(place, task);
            }
            Err(error) => self.ended.push(task.fail(error)),
        }
    }
}

impl<L: Listener> Running<L> {
    fn publish(&mut self, engine: &mut Engine) {
        if let Err(error) = engine.publish(&mut self.state, &self.task.tokens) {
            self.task.failure = Some(error);
        }
    }

    /// The listener hears once, when it is known how many tokens need no prefill.
    pub(super) fn tell_of_start(&mut self, engine: &mut Engine) {
        let task = &mut self.task;
        if self.load.is_none() && !task.has_started {
            task.has_started = true;
            task.outcome.cached_tokens = self.state.lease.len;
            task.cursor = engine.drafter.add_prompt(&task.tokens);
            task.listener.started(self.state.lease.len);
        }
    }
}
