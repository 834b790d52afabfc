//! Streams and events. Work runs as late as it may: when the host waits, and only what that wait depends on.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::graph::{CapturePoint, Node};
use super::{Device, Handle, LEGACY_STREAM, Work, count};
use crate::fault::{Result, ensure, fault};
use crate::ptx::Footprint;

/// A position in a stream: the stream, and a number of its entries.
type Point = (Handle, u64);
type Timestamp = Arc<OnceLock<Duration>>;

enum Entry {
    Work(Arc<Work>),
    Wait(Point),
    Record(Timestamp),
}

#[derive(Default)]
pub struct Stream {
    /// Whether it synchronises implicitly with the legacy stream.
    pub(super) blocking: bool,
    /// The stream that began the capture that this one is part of.
    pub(super) capture: Option<Handle>,
    queue: VecDeque<Entry>,
    done: u64,
    /// The footprints of the kernels that have run and that the next may overlap.
    footprints: Vec<Footprint>,
    /// The point that the last query asked about.
    polled: u64,
    /// A destroyed stream lives on until its work has run.
    destroyed: bool,
}

impl Stream {
    pub fn new(blocking: bool) -> Self {
        Self { blocking, ..Self::default() }
    }

    fn end(&self) -> u64 {
        self.done + self.queue.len() as u64
    }
}

#[derive(Clone, Default)]
pub(super) enum Record {
    #[default]
    Never,
    At(Point, Timestamp),
    /// Recorded during a capture. It marks a dependency, and has no timestamp.
    Captured(CapturePoint),
}

pub struct Event {
    timed: bool,
    pub(super) record: Record,
}

impl Event {
    pub fn new(timed: bool) -> Self {
        Self { timed, record: Record::Never }
    }
}

impl Device {
    pub(super) fn stream(&mut self, handle: Handle) -> Result<&mut Stream> {
        let stream = self.streams.get(handle)?;
        ensure!(!stream.destroyed, InvalidHandle, "stream {handle:#x} was destroyed");
        Ok(stream)
    }

    pub fn destroy_stream(&mut self, handle: Handle) -> Result {
        ensure!(handle != LEGACY_STREAM, InvalidHandle, "the legacy stream cannot be destroyed");
        self.refuse_in_capture(handle, "destroying a stream")?;
        self.stream(handle)?.destroyed = true;
        self.streams.retain(|stream| !(stream.destroyed && stream.queue.is_empty()));
        Ok(())
    }

    /// Appends an entry, after the waits that the legacy stream implies, and returns the point just after it.
    fn push(&mut self, handle: Handle, entry: Entry) -> Result<Point> {
        let blocking = self.stream(handle)?.blocking;
        let precedes = |other: Handle, stream: &Stream| match handle {
            LEGACY_STREAM => stream.blocking,
            _ => blocking && other == LEGACY_STREAM,
        };
        let earlier = self.streams.0.iter().filter(|(other, stream)| precedes(**other, stream));
        if let Some(origin) = earlier.clone().find_map(|(_, stream)| stream.capture) {
            return Err(self.invalidate(origin, fault!(CaptureImplicit, "the legacy stream is used during a capture")));
        }
        let waits: Vec<_> = earlier.map(|(other, stream)| Entry::Wait((*other, stream.end()))).collect();
        let stream = self.stream(handle)?;
        stream.queue.extend(waits.into_iter().chain([entry]));
        Ok((handle, stream.end()))
    }

    pub fn submit(&mut self, stream: Handle, work: Work) -> Result {
        if matches!(work, Work::Kernel { .. } | Work::Gemm(_) | Work::Nccl(_)) && self.stream(stream)?.capture.is_none()
        {
            count(|counts| &mut counts.launches);
        }
        self.submit_node(stream, Node::Work(Arc::new(work)))
    }

    /// Adds a node to the stream's capture if it has one, and otherwise to its queue.
    pub fn submit_node(&mut self, stream: Handle, node: Node) -> Result {
        if let Some(origin) = self.stream(stream)?.capture {
            return self.capture_node(origin, stream, node);
        }
        match node {
            Node::Work(work) => self.push(stream, Entry::Work(work)).map(drop),
            Node::Record(event) => {
                let time = Timestamp::default();
                self.events.get(event)?.record = Record::At(self.push(stream, Entry::Record(time.clone()))?, time);
                Ok(())
            }
            Node::Wait(event) => match self.recorded(event)? {
                Some((point, _)) => self.push(stream, Entry::Wait(point)).map(drop),
                None => Ok(()),
            },
        }
    }

    fn recorded(&mut self, event: Handle) -> Result<Option<(Point, Timestamp)>> {
        match self.events.get(event)?.record.clone() {
            Record::Never => Ok(None),
            Record::At(point, time) => Ok(Some((point, time))),
            Record::Captured(progress) => {
                let fault = fault!(CapturedEvent, "the event was last recorded in a capture, and not as external");
                Err(if self.is_current(&progress) { self.invalidate(progress.origin, fault) } else { fault })
            }
        }
    }

    fn run_to(&mut self, (handle, target): Point) -> Result {
        while let Some(stream) = self.streams.0.get_mut(&handle).filter(|stream| stream.done < target) {
            stream.done += 1;
            match stream.queue.pop_front().expect("a point never lies past its stream's end") {
                Entry::Wait(point) => self.run_to(point)?,
                Entry::Record(time) => drop(time.set(self.busy)),
                Entry::Work(work) => {
                    let start = Instant::now();
                    let has_dependent = matches!(stream.queue.front(), Some(Entry::Work(next)) if next.starts_early());
                    let result = work.run(&mut self.memory, std::mem::take(&mut stream.footprints), has_dependent);
                    stream.footprints = result.inspect_err(|fault| self.sticky = Some(fault.clone()))?;
                    self.busy += start.elapsed();
                }
            }
        }
        Ok(())
    }

    /// Runs up to a point. A query says "not ready" the first time that it asks, so that polling is exercised and ends.
    fn reach(&mut self, point: Point, blocks: bool) -> Result {
        if blocks {
            count(|counts| &mut counts.synchronisations);
        } else if let Some(stream) =
            self.streams.0.get_mut(&point.0).filter(|stream| stream.done.max(stream.polled) < point.1)
        {
            stream.polled = point.1;
            return Err(fault!(NotReady, "the work has not run"));
        }
        self.run_to(point)
    }

    pub fn reach_stream(&mut self, stream: Handle, blocks: bool) -> Result {
        self.refuse_in_capture(stream, "synchronising or querying a stream")?;
        self.refuse_beside_capture("synchronising or querying a stream")?;
        let point = match stream {
            // An empty entry, which brings the legacy stream's implied waits with it.
            LEGACY_STREAM if blocks => self.push(stream, Entry::Wait((stream, 0)))?,
            _ => (stream, self.stream(stream)?.end()),
        };
        self.reach(point, blocks)
    }

    pub fn reach_event(&mut self, event: Handle, blocks: bool) -> Result {
        let point = self.recorded(event)?.map_or((LEGACY_STREAM, 0), |(point, _)| point);
        self.refuse_beside_capture("synchronising or querying an event")?;
        self.reach(point, blocks)
    }

    /// Runs everything, the newest stream first, since the oldest is likeliest to be what the others forgot to wait for.
    pub fn drain(&mut self) -> Result {
        count(|counts| &mut counts.synchronisations);
        let mut ends: Vec<_> = self.streams.0.iter().map(|(handle, stream)| (*handle, stream.end())).collect();
        ends.sort_unstable();
        ends.into_iter().rev().try_for_each(|point| self.run_to(point))
    }

    pub fn elapsed_ms(&mut self, start: Handle, end: Handle) -> Result<f32> {
        let mut seconds = |event| {
            ensure!(self.events.get(event)?.timed, InvalidHandle, "the event was created without timing");
            let (_, time) =
                self.recorded(event)?.ok_or_else(|| fault!(InvalidHandle, "the event was never recorded"))?;
            time.get().map(Duration::as_secs_f64).ok_or_else(|| fault!(NotReady, "the event has not happened"))
        };
        Ok(((seconds(end)? - seconds(start)?) * 1e3) as f32)
    }
}
