//! Runs the work on streams, once something waits for it.

use std::io::Write;
use std::time::Instant;

use cudarc::driver::sys::cudaError_enum::*;
use serde_json::json;

use super::errors::code_of;
use super::streams::DEFAULT_STREAM;
use super::work::{Mark, Work};
use super::{Driver, Handle, Status, ensure, explain};
use crate::fault::Problem;
use crate::{Counters, Launch};

impl Driver {
    /// Runs a stream's work up to a mark, and whatever that waits for. Behind a kernel that hangs, it never returns.
    pub fn reach(&mut self, mark: Mark) -> Status {
        self.approach(mark)?;
        if self.hangs {
            loop {
                std::thread::park();
            }
        }
        Ok(())
    }

    fn approach(&mut self, mark: Mark) -> Status {
        while let Some(work) = self.streams.next_before(mark) {
            self.perform(&work).inspect_err(|&code| self.failure = Some(code))?;
        }
        Ok(())
    }

    /// To poll is to wait, unless a kernel hangs.
    pub fn query(&mut self, stream: Handle) -> Status {
        for mark in self.streams.marks_to_wait_for(stream)? {
            self.approach(mark)?;
        }
        ensure(!self.hangs, CUDA_ERROR_NOT_READY)
    }

    pub fn query_event(&mut self, event: Handle) -> Status {
        if let Some((mark, _)) = self.streams.recorded(event)? {
            self.approach(mark)?;
        }
        ensure(!self.hangs, CUDA_ERROR_NOT_READY)
    }

    pub fn synchronise(&mut self, stream: Handle) -> Status {
        for mark in self.streams.marks_to_wait_for(stream)? {
            self.reach(mark)?;
        }
        Ok(())
    }

    /// The newest stream goes first, which is the order least likely to hide a missing wait.
    pub fn synchronise_all(&mut self) -> Status {
        if let Some(code) = self.failure {
            return Err(code);
        }
        for mark in self.streams.ends().into_iter().rev() {
            self.reach(mark)?;
        }
        Ok(())
    }

    fn perform(&mut self, work: &Work) -> Status {
        if self.hangs {
            return Ok(());
        }
        let memory = &mut self.gpu.memory;
        let lost = |problem: Box<Problem>| explain(code_of(problem.kind), format!("in a copy: {problem}"));
        match *work {
            Work::Launch(ref launch) => self.run(launch),
            Work::LateUpload { to, from, len } => memory.write(to, &from.read_if_mapped(len)?).map_err(lost),
            Work::Staged { to, ref bytes } => memory.write(to, bytes).map_err(lost),
            Work::Upload { to, from, len } => memory.write(to, &from.read(len)?).map_err(lost),
            Work::Download { to, from, len } => to.write(&memory.download(from, len).map_err(lost)?),
            Work::Copy { to, from, len } => memory.copy(to, from, len).map_err(lost),
            Work::Fill { to, ref pattern, count } => memory.write(to, &pattern.repeat(count)).map_err(lost),
            Work::Free(address) => ensure(memory.free(address), CUDA_ERROR_INVALID_VALUE),
            Work::Graph(ref nodes) => nodes.iter().try_for_each(|node| self.perform(node)),
            Work::Record(ref time) => {
                time.get_or_init(Instant::now);
                Ok(())
            }
            Work::After(mark) => self.approach(mark),
        }
    }

    fn run(&mut self, launch: &Launch) -> Status {
        let name = &launch.kernel.name;
        if self.hardships.fault.as_mut().is_some_and(|chosen| chosen.is_reached_by(name)) {
            return Err(explain(
                CUDA_ERROR_ILLEGAL_ADDRESS,
                format!("kernel `{name}` fails, as --fault asks"),
            ));
        }
        if self.hardships.hang.as_mut().is_some_and(|chosen| chosen.is_reached_by(name)) {
            self.hangs = true;
            return Ok(());
        }
        let counters = self.gpu.run(launch).map_err(|fault| explain(code_of(fault.kind), fault))?;
        self.log(launch, counters)
    }

    fn log(&mut self, launch: &Launch, counters: Counters) -> Status {
        let Some(file) = &mut self.counters else { return Ok(()) };
        let mut line = json!(counters);
        line["kernel"] = json!(launch.kernel.name);
        line["grid"] = json!(launch.grid);
        line["block"] = json!(launch.block);
        file.write_all(format!("{line}\n").as_bytes()).map_err(|error| {
            explain(CUDA_ERROR_OPERATING_SYSTEM, format!("cannot write the counters: {error}"))
        })
    }

    /// Submits a copy or a fill, after checking its ranges. `None` is the synchronous form of the call.
    pub fn transfer(&mut self, stream: Option<Handle>, mut work: Work) -> Status {
        let (ranges, host) = match work {
            Work::Upload { to, from, len } => (vec![(to, len)], Some(from)),
            Work::Download { to, from, len } => (vec![(from, len)], Some(to)),
            Work::Copy { to, from, len } => (vec![(to, len), (from, len)], None),
            Work::Fill { to, ref pattern, count } => {
                ensure(to.is_multiple_of(pattern.len() as u64), CUDA_ERROR_INVALID_VALUE)?;
                (vec![(to, pattern.len().saturating_mul(count))], None)
            }
            _ => unreachable!("only copies and fills are transfers"),
        };
        if ranges[0].1 == 0 {
            return Ok(());
        }
        if let Some(buffer) = host {
            buffer.check()?;
        }
        for (address, len) in ranges {
            self.gpu
                .memory
                .check(address, len)
                .map_err(|problem| explain(CUDA_ERROR_INVALID_VALUE, format!("in a copy: {problem}")))?;
        }

        // Real drivers are usually done with pageable memory when the call returns, unless it is being captured.
        let is_synchronous = stream.is_none();
        let stream = stream.unwrap_or(DEFAULT_STREAM);
        let is_pageable =
            host.is_some_and(|buffer| !self.pinned.holds(buffer)) && !self.streams.is_capturing(stream)?;
        let waits =
            (is_synchronous && host.is_some()) || (is_pageable && matches!(work, Work::Download { .. }));
        if let (&Work::Upload { to, from, len }, true) = (&work, is_pageable) {
            work = if self.hardships.late_copies && !is_synchronous {
                from.refuse_mapped_file()?;
                Work::LateUpload { to, from, len }
            } else {
                Work::Staged { to, bytes: from.read(len)? }
            };
        }
        self.streams.submit(stream, work)?;
        if waits { self.synchronise(stream) } else { Ok(()) }
    }

    pub fn allocate(&mut self, bytes: usize) -> Status<u64> {
        ensure(self.hardships.max_allocation.is_none_or(|most| bytes <= most), CUDA_ERROR_OUT_OF_MEMORY)?;
        self.gpu.memory.allocate(bytes).ok_or(CUDA_ERROR_OUT_OF_MEMORY)
    }
}
