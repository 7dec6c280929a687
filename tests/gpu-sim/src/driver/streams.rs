//! Streams, events and graphs: queues of work, and the order between them.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use cudarc::driver::sys::CUstreamCaptureStatus;
use cudarc::driver::sys::cudaError_enum::*;

use super::work::{Mark, Work};
use super::{Handle, Status, Table, ensure, explain};

/// The legacy stream, which takes turns with all streams that were not made non-blocking.
pub const DEFAULT_STREAM: Handle = 0;
/// `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`.
const DEFAULT_ALIASES: [Handle; 2] = [1, 2];

#[derive(Default)]
struct Stream {
    queue: VecDeque<Work>,
    taken: u64,
    is_blocking: bool,
    /// A destroyed stream's work still runs.
    is_destroyed: bool,
    capture: Option<Handle>,
}

#[derive(Default)]
enum Event {
    #[default]
    Unrecorded,
    Recorded(Mark, Arc<OnceLock<Instant>>),
    /// The event was recorded in a capture, after these nodes.
    Captured(Handle, Vec<usize>),
}

/// Nodes replay in the order they were captured, which respects every dependency.
struct Capture {
    origin: Handle,
    nodes: Vec<Work>,
    /// For each stream that has joined, the nodes that its next would come after.
    ancestors: Vec<(Handle, Vec<usize>)>,
    is_invalid: bool,
}

impl Capture {
    fn ancestors_of(&mut self, stream: Handle) -> &mut Vec<usize> {
        let index = self.ancestors.iter().position(|(member, _)| *member == stream).unwrap_or_else(|| {
            self.ancestors.push((stream, vec![]));
            self.ancestors.len() - 1
        });
        &mut self.ancestors[index].1
    }
}

#[derive(Default)]
pub struct Streams {
    streams: Table<Stream>,
    events: Table<Event>,
    captures: Table<Capture>,
    pub graphs: Table<Arc<[Work]>>,
    pub executables: Table<Arc<[Work]>>,
}

fn canonical(stream: Handle) -> Handle {
    if DEFAULT_ALIASES.contains(&stream) { DEFAULT_STREAM } else { stream }
}

impl Streams {
    pub fn new() -> Self {
        let mut all = Self::default();
        all.streams.0.insert(DEFAULT_STREAM, Stream::default());
        all
    }

    pub fn create(&mut self, is_blocking: bool) -> Handle {
        self.streams.insert(Stream { is_blocking, ..Stream::default() })
    }

    pub fn destroy(&mut self, stream: Handle) -> Status {
        ensure(canonical(stream) != DEFAULT_STREAM, CUDA_ERROR_INVALID_HANDLE)?;
        self.stream(stream).map(|stream| stream.is_destroyed = true)
    }

    fn stream(&mut self, stream: Handle) -> Status<&mut Stream> {
        self.streams
            .get(canonical(stream))
            .ok()
            .filter(|stream| !stream.is_destroyed)
            .ok_or(CUDA_ERROR_INVALID_HANDLE)
    }

    fn end(&self, stream: Handle) -> Mark {
        let Stream { taken, queue, .. } = &self.streams.0[&canonical(stream)];
        Mark { stream: canonical(stream), position: taken + queue.len() as u64 }
    }

    /// The ends of all streams that have work, oldest stream first.
    pub fn ends(&self) -> Vec<Mark> {
        let mut busy: Vec<Handle> = self
            .streams
            .0
            .iter()
            .filter(|(_, stream)| !stream.queue.is_empty())
            .map(|(&handle, _)| handle)
            .collect();
        busy.sort_unstable();
        busy.into_iter().map(|stream| self.end(stream)).collect()
    }

    /// What new work on a stream must follow besides that stream's own.
    fn implied_waits(&mut self, stream: Handle) -> Status<Vec<Mark>> {
        let is_blocking = self.stream(stream)?.is_blocking;
        let is_default = canonical(stream) == DEFAULT_STREAM;
        if let Some(capture) = self
            .streams
            .0
            .values()
            .find_map(|other| other.capture.filter(|_| is_default && other.is_blocking))
        {
            self.captures.get(capture)?.is_invalid = true;
            return Err(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        }
        let takes_turns = |mark: &Mark| {
            if is_default {
                self.streams.0[&mark.stream].is_blocking
            } else {
                is_blocking && mark.stream == DEFAULT_STREAM
            }
        };
        Ok(self.ends().into_iter().filter(takes_turns).collect())
    }

    pub fn submit(&mut self, stream: Handle, work: Work) -> Status {
        if let Some(capture) = self.capture_of(stream)? {
            let node = capture.nodes.len();
            capture.ancestors_of(stream).push(node);
            capture.nodes.push(work);
            return Ok(());
        }
        let waits = self.implied_waits(stream)?;
        self.stream(stream)
            .map(|stream| stream.queue.extend(waits.into_iter().map(Work::After).chain([work])))
    }

    pub fn next_before(&mut self, mark: Mark) -> Option<Work> {
        let stream = self.streams.get(mark.stream).ok().filter(|stream| stream.taken < mark.position)?;
        stream.taken += 1;
        stream.queue.pop_front()
    }

    pub fn marks_to_wait_for(&mut self, stream: Handle) -> Status<Vec<Mark>> {
        self.refuse_while_capturing(Some(stream), "waiting for a stream")?;
        let implied = if canonical(stream) == DEFAULT_STREAM { self.implied_waits(stream)? } else { vec![] };
        Ok([implied, vec![self.end(stream)]].concat())
    }

    /// Invalidates the capture of a stream, or all captures, if there is one.
    pub fn refuse_while_capturing(&mut self, stream: Option<Handle>, what: &str) -> Status {
        let own = stream.map(|stream| self.stream(stream).map(|stream| stream.capture)).transpose()?;
        let captures =
            self.captures.0.iter_mut().filter(|(handle, _)| own.is_none_or(|own| own == Some(**handle)));
        match captures.map(|(_, capture)| capture.is_invalid = true).count() {
            0 => Ok(()),
            _ => Err(explain(
                CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                format!("{what} cannot be part of a capture"),
            )),
        }
    }

    pub fn create_event(&mut self) -> Handle {
        self.events.insert(Event::Unrecorded)
    }

    pub fn destroy_event(&mut self, event: Handle) -> Status {
        self.events.remove(event).map(drop)
    }

    pub fn record(&mut self, event: Handle, stream: Handle) -> Status {
        self.events.get(event)?;
        let recorded = match self.stream(stream)?.capture {
            Some(capture) => {
                Event::Captured(capture, self.captures.get(capture)?.ancestors_of(stream).clone())
            }
            None => {
                let time = Arc::<OnceLock<Instant>>::default();
                self.submit(stream, Work::Record(time.clone()))?;
                Event::Recorded(self.end(stream), time)
            }
        };
        self.events.get(event).map(|event| *event = recorded)
    }

    /// Where an event was last recorded, and when the simulator got there.
    pub fn recorded(&mut self, event: Handle) -> Status<Option<(Mark, Option<Instant>)>> {
        match self.events.get(event)? {
            Event::Unrecorded => Ok(None),
            Event::Recorded(mark, time) => Ok(Some((*mark, time.get().copied()))),
            Event::Captured(..) => Err(CUDA_ERROR_CAPTURED_EVENT),
        }
    }

    pub fn wait_for_event(&mut self, stream: Handle, event: Handle) -> Status {
        let own = self.stream(stream)?.capture;
        match (&*self.events.get(event)?, own) {
            (Event::Unrecorded, _) => Ok(()),
            (&Event::Recorded(mark, _), None) => self.submit(stream, Work::After(mark)),
            (Event::Recorded(..), Some(capture)) => {
                self.captures.get(capture)?.is_invalid = true;
                let reason = "a capture waits for an event from outside it; with cudarc, call disable_event_tracking before allocating";
                Err(explain(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, reason))
            }
            (Event::Captured(capture, _), Some(own)) if *capture != own => {
                Err(CUDA_ERROR_STREAM_CAPTURE_MERGE)
            }
            (Event::Captured(capture, nodes), _) => {
                let capture = *capture;
                let ancestors =
                    self.captures.get(capture).map_err(|_| CUDA_ERROR_INVALID_VALUE)?.ancestors_of(stream);
                ancestors.extend(nodes);
                ancestors.sort_unstable();
                ancestors.dedup();
                self.stream(stream).map(|stream| stream.capture = Some(capture))
            }
        }
    }

    fn capture_of(&mut self, stream: Handle) -> Status<Option<&mut Capture>> {
        let Some(capture) = self.stream(stream)?.capture else { return Ok(None) };
        let capture = self.captures.get(capture)?;
        ensure(!capture.is_invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)?;
        Ok(Some(capture))
    }

    pub fn is_capturing(&mut self, stream: Handle) -> Status<bool> {
        self.capture_of(stream).map(|capture| capture.is_some())
    }

    pub fn capture_status(&mut self, stream: Handle) -> Status<CUstreamCaptureStatus> {
        match self.is_capturing(stream) {
            Ok(true) => Ok(CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE),
            Ok(false) => Ok(CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE),
            Err(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED) => {
                Ok(CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_INVALIDATED)
            }
            Err(code) => Err(code),
        }
    }

    pub fn begin_capture(&mut self, stream: Handle) -> Status {
        if canonical(stream) == DEFAULT_STREAM {
            return Err(explain(
                CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                "the default stream cannot be captured; create another",
            ));
        }
        ensure(self.stream(stream)?.capture.is_none(), CUDA_ERROR_ILLEGAL_STATE)?;
        let capture = self.captures.insert(Capture {
            origin: stream,
            nodes: vec![],
            ancestors: vec![],
            is_invalid: false,
        });
        self.stream(stream).map(|stream| stream.capture = Some(capture))
    }

    pub fn end_capture(&mut self, stream: Handle) -> Status<Handle> {
        let handle = self.stream(stream)?.capture.ok_or(CUDA_ERROR_ILLEGAL_STATE)?;
        ensure(self.captures.get(handle)?.origin == stream, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED)?;
        for stream in self.streams.0.values_mut() {
            if stream.capture == Some(handle) {
                stream.capture = None;
            }
        }
        let mut capture = self.captures.remove(handle)?;
        ensure(!capture.is_invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)?;
        ensure(
            capture.ancestors_of(stream).len() == capture.nodes.len(),
            CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
        )?;
        Ok(self.graphs.insert(capture.nodes.into()))
    }
}
