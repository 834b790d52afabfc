//! The thread that waits for the device, so that the thread which issues steps never does.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use baton_request::Scored;

use super::driver::{Context, Event, PinnedMemory, Result, Stream};
use super::sample::ResultLayout;
use crate::{BackendError, LayersDone, StepDone};

/// The host's side of one step in flight.
pub(super) struct StepSlot {
    /// The step's plan, and a second one for its logits requests if their sampling parameters are deferred.
    pub plans: [Option<PinnedMemory>; 2],
    pub results: PinnedMemory,
    pub progress_events: ProgressEvents,
    pub finished: Event,
}

/// CUDA events in a step. At each, the step's trailers are written in every layer below the one noted for it.
#[derive(Default)]
pub(super) struct ProgressEvents {
    events: Vec<Event>,
    layers: Vec<u32>,
}

impl ProgressEvents {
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
pub(super) struct IssuedStep {
    pub slot: StepSlot,
    pub result_layout: Result<ResultLayout>,
    pub progress: LayersDone,
    pub done: StepDone,
}

/// Fails the step that is being waited for, when the device will never finish it.
#[derive(Clone, Default)]
pub(super) struct StepAborter(Arc<Mutex<Option<StepDone>>>);

impl StepAborter {
    pub fn fail(&self, error: BackendError) {
        self.call_back(Err(error));
    }

    /// Gives the result of `wait`, or a failure that comes first. No step may be in flight.
    pub fn unless_failed(&self, wait: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        let ((finish, finished), this) = (channel(), self.clone());
        *self.0.lock().unwrap() = Some(Box::new(move |result| _ = finish.send(result)));
        spawn("cuda-wait", move || this.call_back(wait().map(|()| Vec::new())))?;
        finished.recv().expect("the callback is kept until it is called").map(drop)
    }

    /// Only the first call for a step has any effect.
    fn call_back(&self, result: Result<Vec<Scored>>) {
        let done = self.0.lock().unwrap().take();
        if let Some(done) = done {
            done(result);
        }
    }
}

pub(super) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let thread = thread::Builder::new().name(name.to_owned()).spawn(work);
    thread.map_err(|error| BackendError::Device(format!("cannot start a thread: {error}")))
}

pub(super) struct Completion {
    free: Receiver<StepSlot>,
    running: Option<(Sender<IssuedStep>, JoinHandle<()>)>,
}

impl Completion {
    pub fn start(
        context: &Arc<Context>,
        slots: usize,
        plan_bytes: usize,
        result_bytes: usize,
        awaited: StepAborter,
    ) -> Result<Self> {
        let ((release, free), (issued, steps)) = (channel(), channel::<IssuedStep>());
        for _ in 0..slots {
            let (plan, results) = (PinnedMemory::new(context, plan_bytes)?, PinnedMemory::new(context, result_bytes)?);
            let _ = release.send(StepSlot {
                plans: [Some(plan), None],
                results,
                progress_events: ProgressEvents::default(),
                finished: Event::new(context)?,
            });
        }
        let context = context.clone();
        let complete = move || {
            for IssuedStep { mut slot, result_layout, mut progress, done } in steps {
                *awaited.0.lock().unwrap() = Some(done);
                let result =
                    result_layout.and_then(|result_layout| finish(&context, &slot, &result_layout, &mut progress));
                slot.progress_events.layers.clear();
                // Before `done`, which may lead straight to the next step.
                let _ = release.send(slot);
                awaited.call_back(result);
            }
        };
        let thread = spawn("cuda-completion", complete)?;
        Ok(Self { free, running: Some((issued, thread)) })
    }

    /// Takes a free slot. It waits only if every slot has a step that has not finished.
    pub fn slot(&self) -> StepSlot {
        self.free.recv().expect("a step's callback panicked")
    }

    pub fn watch(&self, step: IssuedStep) {
        let sent = self.running.as_ref().is_some_and(|(steps, _)| steps.send(step).is_ok());
        assert!(sent, "a step's callback panicked");
    }
}

fn finish(
    context: &Context,
    slot: &StepSlot,
    result_layout: &ResultLayout,
    progress: &mut LayersDone,
) -> Result<Vec<Scored>> {
    context.bind()?;
    for (event, &layer) in slot.progress_events.events.iter().zip(&slot.progress_events.layers) {
        event.wait()?;
        progress(layer);
    }
    slot.finished.wait()?;
    Ok(result_layout.read(&slot.results[..result_layout.bytes()]))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_ends_a_wait_that_the_device_never_would() {
        let (aborter, (_never, hung)) = (StepAborter::default(), channel::<()>());
        assert_eq!(aborter.unless_failed(|| Ok(())), Ok(()));
        let (watcher, failure) = (aborter.clone(), || BackendError::Device("the network is down".to_owned()));
        let outcome = aborter.unless_failed(move || {
            watcher.fail(failure());
            _ = hung.recv();
            Ok(())
        });
        assert_eq!(outcome, Err(failure()));
    }
}
