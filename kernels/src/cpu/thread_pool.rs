//! The work-stealing pool of compute threads.
//!
//! A job is a range of items. Each worker starts on a contiguous share of its own, so that it reads memory in long
//! runs, and then steals from the far end of the other shares. A job ends when its items are finished, whoever finished
//! them: a helper that is not running holds nobody up, unless it is in the middle of its work.
//!
//! Only as many workers take part as the pool's [`Allowance`] says. When that shrinks, even during a job, the helpers
//! beyond it finish their tasks and sleep, and the others steal what they leave.

mod share;
mod signal;
#[cfg(test)]
mod tests;

use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{self, AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::{io, mem, process};

use self::share::{MAX_GRAIN, MAX_ITEMS, Share};
use self::signal::Signal;
use super::core_share::{Allowance, CoreShare};
use super::memory::CachePadded;
use super::prefetch::{Prefetcher, WeightStreams};

/// The owner asks for its allowance after this many tasks. Asking reads the clock, which would show after every one.
const TASKS_PER_ALLOWANCE: usize = 8;

type Task<'a> = dyn Fn(Range<usize>) + Sync + 'a;

/// Part `index` of `0..len`, cut into `parts` that differ by at most one.
pub fn part(len: usize, parts: usize, index: usize) -> Range<usize> {
    (len * index).div_ceil(parts)..(len * (index + 1)).div_ceil(parts)
}

/// Whoever runs a kernel's jobs.
pub trait Workers {
    /// How many share a job.
    fn threads(&self) -> usize;
    /// As [`ThreadPool::run`].
    fn run(&mut self, items: usize, grain: usize, task: &Task<'_>);
}

impl Workers for ThreadPool {
    fn threads(&self) -> usize {
        self.threads()
    }

    fn run(&mut self, items: usize, grain: usize, task: &Task<'_>) {
        self.run(items, grain, task);
    }
}

/// Runs part `index` of `count` of each job on the calling thread. It lets a task of one job be a part of a kernel.
pub struct Portion {
    pub index: usize,
    pub count: usize,
}

impl Workers for Portion {
    fn threads(&self) -> usize {
        1
    }

    fn run(&mut self, items: usize, _: usize, task: &Task<'_>) {
        let own = part(items, self.count, self.index);
        if !own.is_empty() {
            task(own);
        }
    }
}

/// Threads that run jobs together with the thread that owns the pool.
pub struct ThreadPool {
    shared: Arc<PoolState>,
    helpers: Vec<JoinHandle<()>>,
    next_weights: WeightStreams,
    prefetch: Prefetcher,
    pacer: Pacer,
    /// Items that the helpers were left, over all jobs. It wraps.
    delegated: usize,
}

struct PoolState {
    /// One for each worker. The owner is worker 0.
    lanes: Vec<Lane>,
    /// The allowance. Only the owner changes it.
    threads: AtomicUsize,
    spin: AtomicBool,
    closing: AtomicBool,
    /// Where the owner waits for the end of a job.
    finished: CachePadded<Signal>,
}

/// All that passes between the owner and one worker. A job starts and ends with few cache lines changing cores, and
/// with none that every worker writes.
#[derive(Default)]
struct Lane {
    inbox: CachePadded<Inbox>,
    /// Items that this helper has finished, over all jobs. It wraps.
    finished: CachePadded<AtomicUsize>,
    /// Where this helper waits for a job.
    started: CachePadded<Signal>,
}

#[derive(Default)]
#[repr(C)]
struct Inbox {
    share: Share,
    job: UnsafeCell<Job>,
}

// SAFETY: `job` is written only while no item is unfinished, and read only by a worker that holds an item of `share`.
unsafe impl Sync for Inbox {}

#[derive(Clone, Copy)]
#[repr(C)]
struct Job {
    task: &'static Task<'static>,
    /// The weights to prefetch after it.
    next_weights: WeightStreams,
}

impl Default for Job {
    fn default() -> Self {
        Self { task: &|_| (), next_weights: WeightStreams::default() }
    }
}

/// Keeps the pool's allowance up to date.
#[derive(Default)]
struct Pacer {
    cores: Option<Box<dyn CoreShare>>,
    tasks: usize,
}

impl Pacer {
    fn after_task(&mut self, pool: &PoolState) {
        self.tasks += 1;
        if self.tasks >= TASKS_PER_ALLOWANCE {
            self.update(pool);
        }
    }

    fn update(&mut self, pool: &PoolState) {
        self.tasks = 0;
        let Some(Allowance { threads, spin }) = self.cores.as_mut().map(|cores| cores.allowance()) else { return };
        let threads = threads.clamp(1, pool.lanes.len());
        // A store would take the line from every helper's cache.
        if (threads, spin) != (pool.threads.load(Relaxed), pool.spin.load(Relaxed)) {
            pool.threads.store(threads, SeqCst);
            pool.spin.store(spin, Relaxed);
        }
    }
}

impl ThreadPool {
    /// Starts `threads - 1` helpers. With `spin`, a waiting thread stays awake for a moment before it sleeps.
    pub fn new(threads: usize, spin: bool) -> io::Result<Self> {
        let shared = Arc::new(PoolState {
            lanes: (0..threads).map(|_| Lane::default()).collect(),
            threads: threads.into(),
            spin: spin.into(),
            closing: false.into(),
            finished: CachePadded::default(),
        });
        let mut pool = Self {
            shared,
            helpers: Vec::new(),
            next_weights: WeightStreams::default(),
            prefetch: Prefetcher::default(),
            pacer: Pacer::default(),
            delegated: 0,
        };
        for worker in 1..threads {
            let shared = Arc::clone(&pool.shared);
            pool.helpers
                .push(thread::Builder::new().name(format!("compute-{worker}")).spawn(move || shared.help(worker))?);
        }
        Ok(pool)
    }

    /// The threads that may compute at the moment, the owner included. Any job can change it.
    pub fn threads(&self) -> usize {
        self.shared.threads.load(Relaxed)
    }

    /// Whether a waiting thread may spin at the moment.
    pub fn spins(&self) -> bool {
        self.shared.spin.load(Relaxed)
    }

    /// From now on, `cores` gives the allowance. Every job must then be part of a pass.
    pub fn share_cores(&mut self, cores: Box<dyn CoreShare>) {
        self.pacer.cores = Some(cores);
    }

    /// As [`CoreShare::begin_pass`].
    pub fn begin_pass(&mut self, samples: bool) {
        self.pacer.cores.iter_mut().for_each(|cores| cores.begin_pass(samples));
        self.pacer.update(&self.shared);
    }

    pub fn end_pass(&mut self) {
        self.pacer.cores.iter_mut().for_each(|cores| cores.end_pass());
    }

    /// From the next job on, a worker that has to wait prefetches the start of its share of `streams`.
    pub fn prefetch_when_idle(&mut self, streams: WeightStreams) {
        self.next_weights = streams;
    }

    /// Calls `task` on ranges of at most `grain` items that cover `0..items` once, and returns when all have returned.
    pub fn run(&mut self, items: usize, grain: usize, task: &Task<'_>) {
        let (grain, threads, shared) = (grain.clamp(1, MAX_GRAIN), self.threads(), &*self.shared);
        if items <= grain || threads == 1 {
            for start in (0..items).step_by(grain) {
                task(start..items.min(start + grain));
                self.pacer.after_task(shared);
            }
            return;
        }
        assert!(items <= MAX_ITEMS, "a job of {items} items is too large");
        // SAFETY: nobody calls the task after this job has finished, which this function waits for and cannot unwind
        // past, so the borrow lasts long enough.
        let task = unsafe { mem::transmute::<&Task<'_>, &Task<'static>>(task) };
        let lanes = &shared.lanes[..threads];
        for (worker, Lane { inbox: CachePadded(inbox), .. }) in lanes.iter().enumerate().rev() {
            // SAFETY: the last job has finished and this share is empty, so nobody reads the cell.
            unsafe { *inbox.job.get() = Job { task, next_weights: self.next_weights } };
            inbox.share.fill(part(items, threads, worker), grain);
        }
        // A helper that is going to sleep either sees its share, or is seen.
        atomic::fence(SeqCst);
        lanes[1..].iter().for_each(|lane| lane.started.0.notify());
        let own = work(lanes, 0, &mut self.prefetch, || {
            self.pacer.after_task(shared);
            true
        });
        self.delegated = self.delegated.wrapping_add(items - own);
        let finished =
            || shared.lanes[1..].iter().map(|lane| lane.finished.0.load(SeqCst)).fold(0, usize::wrapping_add);
        shared.finished.0.wait(self.spins().then_some(&mut self.prefetch), || finished() == self.delegated);
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        self.shared.lanes.iter().for_each(|lane| lane.started.0.notify());
        for helper in self.helpers.drain(..) {
            // A helper's panic ends the process, so there is none to pass on.
            let _ = helper.join();
        }
    }
}

impl PoolState {
    fn help(&self, worker: usize) {
        let (lane, mut finished, mut prefetch) = (&self.lanes[worker], 0usize, Prefetcher::default());
        let is_allowed = || worker < self.threads.load(SeqCst);
        loop {
            let spin = (self.spin.load(Relaxed) && is_allowed()).then_some(&mut prefetch);
            lane.started.0.wait(spin, || !lane.inbox.0.share.is_empty() && is_allowed() || self.closing.load(SeqCst));
            if self.closing.load(SeqCst) {
                return;
            }
            let lanes = &self.lanes[..self.threads.load(Relaxed).max(worker + 1)];
            finished = finished.wrapping_add(work(lanes, worker, &mut prefetch, is_allowed));
            lane.finished.0.store(finished, SeqCst);
            self.finished.0.notify();
        }
    }
}

/// Runs tasks from the share of `worker`, and then from the others, until `goes_on` says no after one. Returns how many
/// items they had.
fn work(lanes: &[Lane], worker: usize, prefetch: &mut Prefetcher, mut goes_on: impl FnMut() -> bool) -> usize {
    let mut finished = 0;
    // Others may still be using what the task borrows, so a panic must not unwind the owner's stack.
    let run_tasks = AssertUnwindSafe(|| {
        for owner in (worker..lanes.len()).chain(0..worker) {
            let inbox = &lanes[owner].inbox.0;
            while let Some(items) = inbox.share.claim(owner == worker) {
                finished += items.len();
                // SAFETY: these items are unfinished, so the cell holds their job, whichever job woke this worker.
                let Job { task, next_weights } = unsafe { *inbox.job.get() };
                prefetch.aim(next_weights, part(next_weights.items, lanes.len(), worker).start);
                task(items);
                if !goes_on() {
                    return;
                }
            }
        }
    });
    panic::catch_unwind(run_tasks).unwrap_or_else(|_| process::abort());
    finished
}
