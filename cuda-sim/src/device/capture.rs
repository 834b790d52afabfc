//! Stream capture and its rules. Breaking one fails the call and invalidates the capture, as in CUDA.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use super::graph::{CapturePoint, Node};
use super::streams::Record;
use super::{Device, Graph, Handle, LEGACY_STREAM};
use crate::fault::{Fault, Result, ensure, fault};

/// Which threads a capture forbids to make calls that block.
#[derive(Clone, Copy, PartialEq)]
pub enum CaptureMode {
    Global,
    ThreadLocal,
    Relaxed,
}

pub struct Capture {
    mode: CaptureMode,
    thread: ThreadId,
    nodes: Vec<Node>,
    /// The current point of the origin stream, and of each stream that has forked from it.
    members: HashMap<Handle, CapturePoint>,
    invalidated_by: Option<String>,
}

impl Device {
    pub fn begin_capture(&mut self, origin: Handle, mode: CaptureMode) -> Result {
        ensure!(origin != LEGACY_STREAM, CaptureUnsupported, "the legacy stream cannot be captured");
        let stream = self.stream(origin)?;
        ensure!(stream.capture.is_none(), IllegalState, "the stream is being captured already");
        stream.capture = Some(origin);
        let members = HashMap::from([(origin, CapturePoint { origin, identity: Arc::new(()), nodes: HashMap::new() })]);
        let capture =
            Capture { mode, thread: thread::current().id(), nodes: Vec::new(), members, invalidated_by: None };
        self.captures.insert(origin, capture);
        Ok(())
    }

    pub fn end_capture(&mut self, stream: Handle) -> Result<Graph> {
        let origin =
            self.stream(stream)?.capture.ok_or_else(|| fault!(IllegalState, "the stream is not being captured"))?;
        if origin != stream {
            return Err(
                self.invalidate(origin, fault!(CaptureUnmatched, "a capture must end on the stream that began it"))
            );
        }
        let capture = self.captures.remove(&origin).expect("a capturing stream has a capture");
        for member in capture.members.keys() {
            self.stream(*member)?.capture = None;
        }
        let may_end = capture.mode == CaptureMode::Relaxed || capture.thread == thread::current().id();
        ensure!(may_end, CaptureWrongThread, "a capture must end on the thread that began it");
        if let Some(cause) = capture.invalidated_by {
            return Err(fault!(CaptureInvalidated, "the capture was spoiled: {cause}"));
        }
        let joined: usize = capture.members[&origin].nodes.values().sum();
        ensure!(
            joined == capture.nodes.len(),
            CaptureUnjoined,
            "a forked stream has work that the origin never waited for"
        );
        Ok(Graph(capture.nodes.into()))
    }

    /// `None` outside a capture, and otherwise whether the capture is still valid.
    pub fn capture_status(&mut self, stream: Handle) -> Result<Option<bool>> {
        Ok(self.stream(stream)?.capture.map(|origin| self.captures[&origin].invalidated_by.is_none()))
    }

    pub(super) fn invalidate(&mut self, origin: Handle, fault: Fault) -> Fault {
        if let Some(capture) = self.captures.get_mut(&origin) {
            capture.invalidated_by.get_or_insert_with(|| fault.cause.clone());
        }
        fault
    }

    /// The check for a call that cannot become part of a graph.
    pub fn refuse_in_capture(&mut self, stream: Handle, action: &str) -> Result {
        let origin = self.stream(stream)?.capture;
        self.refuse(origin, action)
    }

    /// The check for a call that CUDA calls potentially unsafe, whatever stream it is on.
    pub fn refuse_beside_capture(&mut self, action: &str) -> Result {
        let forbids = |capture: &Capture| match capture.mode {
            CaptureMode::Global => true,
            CaptureMode::ThreadLocal => capture.thread == thread::current().id(),
            CaptureMode::Relaxed => false,
        };
        self.refuse(self.captures.iter().find(|(_, capture)| forbids(capture)).map(|(origin, _)| *origin), action)
    }

    /// The check for a call that involves every stream.
    pub fn refuse_in_any_capture(&mut self, action: &str) -> Result {
        self.refuse(self.captures.keys().next().copied(), action)
    }

    fn refuse(&mut self, origin: Option<Handle>, action: &str) -> Result {
        match origin {
            Some(origin) => {
                Err(self.invalidate(origin, fault!(CaptureUnsupported, "{action} is not allowed during a capture")))
            }
            None => Ok(()),
        }
    }

    fn sound_capture(&mut self, origin: Handle) -> Result<&mut Capture> {
        let capture = self.captures.get_mut(&origin).expect("a capturing stream has a capture");
        match &capture.invalidated_by {
            Some(cause) => Err(fault!(CaptureInvalidated, "the capture was spoiled: {cause}")),
            None => Ok(capture),
        }
    }

    pub(super) fn capture_node(&mut self, origin: Handle, stream: Handle, node: Node) -> Result {
        let capture = self.sound_capture(origin)?;
        capture.nodes.push(node);
        capture.members.entry(stream).and_modify(|progress| *progress.nodes.entry(stream).or_default() += 1);
        Ok(())
    }

    pub(super) fn is_current(&self, progress: &CapturePoint) -> bool {
        let capture = self.captures.get(&progress.origin);
        capture.is_some_and(|capture| Arc::ptr_eq(&capture.members[&progress.origin].identity, &progress.identity))
    }

    pub fn record_event(&mut self, event: Handle, stream: Handle, external: bool) -> Result {
        self.events.get(event)?;
        match self.stream(stream)?.capture {
            Some(origin) if !external => {
                self.events.get(event)?.record = Record::Captured(self.sound_capture(origin)?.members[&stream].clone());
                Ok(())
            }
            None if external => Err(fault!(IllegalState, "an external record is only for a stream being captured")),
            _ => self.submit_node(stream, Node::Record(event)),
        }
    }

    pub fn wait_event(&mut self, event: Handle, stream: Handle, external: bool) -> Result {
        match (self.stream(stream)?.capture, self.events.get(event)?.record.clone()) {
            (None, _) if external => Err(fault!(IllegalState, "an external wait is only for a stream being captured")),
            (Some(_), _) if external => self.submit_node(stream, Node::Wait(event)),
            (_, Record::Captured(progress)) if self.is_current(&progress) => self.follow(stream, progress),
            (Some(_), Record::Never) => Ok(()),
            (Some(origin), _) => {
                Err(self.invalidate(origin, fault!(CaptureIsolation, "a capture waits for work outside it")))
            }
            (None, _) => self.submit_node(stream, Node::Wait(event)),
        }
    }

    /// Makes a stream depend on a point in a capture, which joins the stream to that capture.
    fn follow(&mut self, stream: Handle, point: CapturePoint) -> Result {
        if stream == LEGACY_STREAM {
            return self.refuse(Some(point.origin), "forking to the legacy stream");
        }
        self.sound_capture(point.origin)?;
        let origin = *self.stream(stream)?.capture.get_or_insert(point.origin);
        if origin != point.origin {
            return Err(self.invalidate(origin, fault!(CaptureMerge, "one capture waits for another")));
        }
        let progress = self.sound_capture(origin)?.members.entry(stream).or_insert_with(|| point.clone());
        for (member, nodes) in point.nodes {
            let known = progress.nodes.entry(member).or_default();
            *known = nodes.max(*known);
        }
        Ok(())
    }
}
