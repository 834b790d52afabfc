//! The thread that waits for the device, so that the thread which issues steps never does.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use baton_request::Scored;

use super::driver::{Context, Event, Pinned, Result, Stream};
use super::sample::Expected;
use crate::{BackendError, LayersDone, StepDone};

/// The host's side of one step in flight.
pub(super) struct Slot {
    /// The step's plan, and that of its picks if they are late.
    pub plans: [Option<Pinned>; 2],
    pub results: Pinned,
    pub marks: Marks,
    pub finished: Event,
}

/// Points in a step at which its stamps are written below some layer.
#[derive(Default)]
pub(super) struct Marks {
    events: Vec<Event>,
    layers: Vec<u32>,
}

impl Marks {
    pub fn record(&mut self, stream: &Stream, layer: u32) -> Result<()> {
        if self.events.len() == self.layers.len() {
            self.events.push(Event::new(&stream.context)?);
        }
        stream.record(&self.events[self.layers.len()])?;
        self.layers.push(layer);
        Ok(())
    }
}

/// A step that is on the device, or that failed on its way there.
pub(super) struct Issued {
    pub slot: Slot,
    pub expected: Result<Expected>,
    pub progress: LayersDone,
    pub done: StepDone,
}

/// Fails the step that is being waited for, when the device will never finish it.
#[derive(Clone, Default)]
pub(super) struct Alarm(Arc<Mutex<Option<StepDone>>>);

impl Alarm {
    pub fn raise(&self, error: BackendError) {
        self.call_back(Err(error));
    }

    /// Only the first call for a step has any effect.
    fn call_back(&self, result: Result<Vec<Scored>>) {
        let done = self.0.lock().unwrap().take();
        if let Some(done) = done {
            done(result);
        }
    }
}

pub(super) struct Completion {
    pub alarm: Alarm,
    free: Receiver<Slot>,
    running: Option<(Sender<Issued>, JoinHandle<()>)>,
}

impl Completion {
    pub fn start(context: &Arc<Context>, slots: usize, plan_bytes: usize, result_bytes: usize) -> Result<Self> {
        let ((release, free), (issued, steps)) = (channel(), channel::<Issued>());
        for _ in 0..slots {
            let (plan, results) = (Pinned::new(context, plan_bytes)?, Pinned::new(context, result_bytes)?);
            let _ = release.send(Slot {
                plans: [Some(plan), None],
                results,
                marks: Marks::default(),
                finished: Event::new(context)?,
            });
        }
        let (context, alarm) = (context.clone(), Alarm::default());
        let awaited = alarm.clone();
        let complete = move || {
            for Issued { mut slot, expected, mut progress, done } in steps {
                *awaited.0.lock().unwrap() = Some(done);
                let result = expected.and_then(|expected| finish(&context, &slot, &expected, &mut progress));
                slot.marks.layers.clear();
                // Before `done`, which may lead straight to the next step.
                let _ = release.send(slot);
                awaited.call_back(result);
            }
        };
        let thread = thread::Builder::new().name("cuda-completion".to_owned()).spawn(complete);
        let thread = thread.map_err(|error| BackendError::Device(format!("cannot start a thread: {error}")))?;
        Ok(Self { alarm, free, running: Some((issued, thread)) })
    }

    /// Waits only if every slot has a step that has not finished.
    pub fn slot(&self) -> Slot {
        self.free.recv().expect("a step's callback panicked")
    }

    pub fn watch(&self, step: Issued) {
        let sent = self.running.as_ref().is_some_and(|(steps, _)| steps.send(step).is_ok());
        assert!(sent, "a step's callback panicked");
    }
}

fn finish(context: &Context, slot: &Slot, expected: &Expected, progress: &mut LayersDone) -> Result<Vec<Scored>> {
    context.bind()?;
    for (event, &layer) in slot.marks.events.iter().zip(&slot.marks.layers) {
        event.wait()?;
        progress(layer);
    }
    slot.finished.wait()?;
    Ok(expected.read(&slot.results[..expected.bytes()]))
}

impl Drop for Completion {
    /// Lets the steps in flight finish and call back.
    fn drop(&mut self) {
        let Some((steps, thread)) = self.running.take() else { return };
        drop(steps);
        if thread.thread().id() != thread::current().id() {
            let _ = thread.join();
        }
    }
}
