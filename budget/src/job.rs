//! Runs blocking work on another thread, in time slices that clients take in turn.
//!
//! The job belongs to its thread, so code at any depth, such as a template's output, can call [`checkpoint`] and
//! [`reserve`]. Outside a job they do nothing. Once either has failed, the job fails, whatever its work returns.

use std::cell::RefCell;

use baton_request::Failure;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use crate::{Hold, Lane, MemoryPool, Share, Turn, release_free_memory};

/// The value for a runtime's `max_blocking_threads`. A job keeps its thread while it waits for a turn, so the supply of
/// threads must never run out.
pub const MAX_THREADS: usize = 1 << 16;
/// A job that has done more work than this moves to the long lane.
const SHORT: Work = Work::text(32 << 10);
/// A turn lasts until the checkpoint that passes this.
const SLICE: Work = Work::text(16 << 10);
/// A slice of more than this may leave tens of megabytes free on its thread.
const LARGE_SLICE: Work = Work::text(64 << 10);

/// An estimate of processor time that is made from sizes alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct Work(usize);

impl Work {
    /// The work of parsing or writing this much JSON.
    pub const fn json(bytes: usize) -> Self {
        Self(bytes)
    }

    /// The work of tokenizing this much text.
    pub const fn text(bytes: usize) -> Self {
        Self(bytes * 32)
    }

    fn lane(self) -> Lane {
        if self <= SHORT { Lane::Short } else { Lane::Long }
    }
}

struct Job {
    share: Share,
    /// Closed once nobody waits for the job.
    cancelled: oneshot::Sender<()>,
    turn: Option<Turn>,
    /// The work done in all, and in the current turn.
    done: Work,
    slice: Work,
    memory: Hold,
    failure: Option<Failure>,
}

impl Job {
    fn end_turn(&mut self) {
        if std::mem::take(&mut self.slice) > LARGE_SLICE {
            release_free_memory();
        }
        self.turn = None;
    }
}

thread_local! {
    static JOB: RefCell<Option<Job>> = const { RefCell::new(None) };
}

/// Takes the job off its thread, even in a panic.
struct JobGuard;

impl Drop for JobGuard {
    fn drop(&mut self) {
        JOB.take().iter_mut().for_each(Job::end_turn);
    }
}

impl Share {
    /// Runs `work`, which does about `first` before its first checkpoint.
    pub async fn run<T: Send + 'static>(
        &self,
        first: Work,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Failure> {
        let (turn, (cancelled, _cancel_on_drop)) = (Some(self.turn(first.lane()).await), oneshot::channel());
        let memory = self.hold(MemoryPool::Bodies);
        let job = Job { share: self.clone(), cancelled, turn, done: first, slice: first, memory, failure: None };
        let thread = tokio::task::spawn_blocking(move || {
            let _guard = JobGuard;
            JOB.set(Some(job));
            let result = work();
            with_job(|_| Ok(())).map(|()| result)
        });
        thread.await.map_err(|error| Failure::Unavailable(error.to_string()))?
    }
}

/// Declares that the job is about to do `next`. It may wait for a new turn, and it fails if the client has left.
pub fn checkpoint(next: Work) -> Result<(), Failure> {
    with_job(|job| {
        let lane = job.done.lane();
        job.done.0 += next.0;
        if job.turn.is_none() || Work(job.slice.0 + next.0) > SLICE || job.done.lane() != lane {
            job.end_turn();
            job.turn = Handle::current().block_on(async {
                tokio::select! {
                    biased;
                    () = job.cancelled.closed() => None,
                    turn = job.share.turn(job.done.lane()) => Some(turn),
                }
            });
        }
        job.slice.0 += next.0;
        if job.cancelled.is_closed() { Err(Failure::Unavailable("the client has left".into())) } else { Ok(()) }
    })
}

/// Counts `bytes` against [`MemoryPool::Bodies`] until the job ends.
pub fn reserve(bytes: usize) -> Result<(), Failure> {
    with_job(|job| job.memory.grow(bytes))
}

/// Gives up the turn until the next checkpoint, before a wait for something else.
pub(crate) fn yield_turn() {
    JOB.with_borrow_mut(|job| job.iter_mut().for_each(Job::end_turn));
}

fn with_job(step: impl FnOnce(&mut Job) -> Result<(), Failure>) -> Result<(), Failure> {
    JOB.with_borrow_mut(|job| {
        let Some(job) = job else { return Ok(()) };
        if job.failure.is_none() {
            job.failure = step(job).err();
        }
        job.failure.clone().map_or(Ok(()), Err)
    })
}
