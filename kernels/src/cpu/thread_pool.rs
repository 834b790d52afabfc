//! The work-stealing pool of compute threads.
//!
//! A job is a range of items. Each worker starts on a contiguous share of its own, so that it reads memory in long
//! runs, and then steals from the far end of the other shares. A job ends when its items are finished, whoever finished
//! them: a helper that is not running holds nobody up, unless it is in the middle of its work.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, mem, process};

use super::memory::CachePadded;
use super::prefetch::{Prefetcher, WeightStreams};

/// How long a waiting thread spins. It covers the serial parts of a pass and the gap between two passes.
const SPIN: Duration = Duration::from_micros(100);
/// A share's two ends and its grain fit in one atomic word.
const END_BITS: u32 = 26;
const GRAIN_BITS: u32 = 64 - 2 * END_BITS;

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
}

struct PoolState {
    spin: bool,
    shares: Vec<CachePadded<Share>>,
    job: CachePadded<Job>,
    unfinished: CachePadded<AtomicUsize>,
    started: CachePadded<Signal>,
    finished: CachePadded<Signal>,
}

struct Job {
    /// Counts the jobs.
    number: AtomicU64,
    /// The job's task, and the weights to prefetch after it.
    task: UnsafeCell<(&'static Task<'static>, WeightStreams)>,
    closing: AtomicBool,
}

// SAFETY: `task` is written only while no item is unfinished, and read only by a worker that holds an unfinished item.
unsafe impl Sync for Job {}

impl ThreadPool {
    /// Starts `threads - 1` helpers. With `spin`, a waiting thread stays awake for a moment before it sleeps.
    pub fn new(threads: usize, spin: bool) -> io::Result<Self> {
        let shared = Arc::new(PoolState {
            spin,
            shares: (0..threads).map(|_| CachePadded::default()).collect(),
            job: CachePadded(Job {
                number: 0.into(),
                task: UnsafeCell::new((&|_| (), WeightStreams::default())),
                closing: false.into(),
            }),
            unfinished: CachePadded::default(),
            started: CachePadded::default(),
            finished: CachePadded::default(),
        });
        let mut pool = Self {
            shared,
            helpers: Vec::new(),
            next_weights: WeightStreams::default(),
            prefetch: Prefetcher::default(),
        };
        for worker in 1..threads {
            let shared = Arc::clone(&pool.shared);
            pool.helpers
                .push(thread::Builder::new().name(format!("compute-{worker}")).spawn(move || shared.help(worker))?);
        }
        Ok(pool)
    }

    /// The number of threads, the owner included.
    pub fn threads(&self) -> usize {
        self.shared.shares.len()
    }

    /// From the next job on, a worker that has to wait prefetches the start of its share of `streams`.
    pub fn prefetch_when_idle(&mut self, streams: WeightStreams) {
        self.next_weights = streams;
    }

    /// Calls `task` on ranges of at most `grain` items that cover `0..items` once, and returns when all have returned.
    pub fn run(&mut self, items: usize, grain: usize, task: &Task<'_>) {
        let grain = grain.clamp(1, (1 << GRAIN_BITS) - 1);
        if items <= grain || self.helpers.is_empty() {
            return (0..items).step_by(grain).for_each(|start| task(start..items.min(start + grain)));
        }
        assert!(items < 1 << END_BITS, "a job of {items} items is too large");
        let shared = &*self.shared;
        // SAFETY: the last job has finished, so nobody reads the cell. Nor will anybody after this job has finished,
        // which this function waits for and cannot unwind past, so the borrow lasts long enough.
        unsafe { *shared.job.0.task.get() = (mem::transmute::<&Task<'_>, &Task<'static>>(task), self.next_weights) };
        shared.unfinished.0.store(items, Relaxed);
        for (worker, share) in shared.shares.iter().enumerate() {
            share.0.0.store(Share::pack(part(items, self.threads(), worker), grain), Release);
        }
        shared.job.0.number.fetch_add(1, SeqCst);
        shared.started.0.notify();
        shared.work(0, &mut self.prefetch);
        shared.finished.0.wait(shared.spin.then_some(&mut self.prefetch), || shared.unfinished.0.load(SeqCst) == 0);
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.job.0.closing.store(true, SeqCst);
        self.shared.job.0.number.fetch_add(1, SeqCst);
        self.shared.started.0.notify();
        for helper in self.helpers.drain(..) {
            // A helper's panic ends the process, so there is none to pass on.
            let _ = helper.join();
        }
    }
}

impl PoolState {
    fn help(&self, worker: usize) {
        let (job, mut seen, mut prefetch) = (&self.job.0, 0, Prefetcher::default());
        loop {
            self.started.0.wait(self.spin.then_some(&mut prefetch), || job.number.load(SeqCst) != seen);
            seen = job.number.load(SeqCst);
            if job.closing.load(SeqCst) {
                return;
            }
            self.work(worker, &mut prefetch);
        }
    }

    fn work(&self, worker: usize, prefetch: &mut Prefetcher) {
        for owner in (worker..self.shares.len()).chain(0..worker) {
            let mut finished = 0;
            while let Some(items) = self.shares[owner].0.claim(owner == worker) {
                finished += items.len();
                // SAFETY: these items are unfinished, so the cell holds their task, whichever job woke this worker.
                let (task, next_weights) = unsafe { *self.job.0.task.get() };
                prefetch.aim(next_weights, part(next_weights.items, self.shares.len(), worker).start);
                // Others may still be using what the task borrows, so a panic must not unwind the owner's stack.
                panic::catch_unwind(AssertUnwindSafe(|| task(items))).unwrap_or_else(|_| process::abort());
            }
            if finished > 0 && self.unfinished.0.fetch_sub(finished, SeqCst) == finished {
                return self.finished.0.notify();
            }
        }
    }
}

/// The unclaimed items of one worker's share.
#[derive(Default)]
struct Share(AtomicU64);

impl Share {
    fn pack(items: Range<usize>, grain: usize) -> u64 {
        ((grain as u64) << END_BITS | items.end as u64) << END_BITS | items.start as u64
    }

    fn claim(&self, from_front: bool) -> Option<Range<usize>> {
        let mut claimed = 0..0;
        let split = |word: u64| {
            let field = |index| (word >> (index * END_BITS) & ((1 << END_BITS) - 1)) as usize;
            let (start, end, grain) = (field(0), field(1), field(2));
            let count = grain.min(end - start);
            let rest;
            (claimed, rest) = match from_front {
                true => (start..start + count, start + count..end),
                false => (end - count..end, start..end - count),
            };
            (count > 0).then(|| Self::pack(rest, grain))
        };
        self.0.fetch_update(AcqRel, Relaxed, split).ok().map(|_| claimed)
    }
}

/// Where threads wait for a condition on `SeqCst` atomics. Notifying costs one load unless somebody is asleep.
#[derive(Default)]
struct Signal {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    wake: Condvar,
}

impl Signal {
    fn wait(&self, spin: Option<&mut Prefetcher>, ready: impl Fn() -> bool) {
        if ready() || spin.is_some_and(|prefetch| spin_until(&ready, prefetch)) {
            return;
        }
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        self.sleepers.fetch_add(1, SeqCst);
        let _guard = self.wake.wait_while(guard, |()| !ready());
        self.sleepers.fetch_sub(1, SeqCst);
    }

    fn notify(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            // A sleeper holds the lock from its last look at the condition until it is asleep.
            drop(self.lock.lock());
            self.wake.notify_all();
        }
    }
}

fn spin_until(ready: impl Fn() -> bool, prefetch: &mut Prefetcher) -> bool {
    let start = Instant::now();
    while start.elapsed() < SPIN {
        for _ in 0..32 {
            if ready() {
                return true;
            }
            prefetch.advance();
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_of_every_job_runs_once_before_the_job_returns() {
        for (threads, spin) in [(1, false), (2, true), (5, false)] {
            let mut pool = ThreadPool::new(threads, spin).unwrap();
            for job in 0..2000 {
                let runs: Vec<AtomicUsize> = (0..job % 97).map(|_| 0.into()).collect();
                pool.run(runs.len(), 1 + job % 5, &|items| {
                    assert!((1..=1 + job % 5).contains(&items.len()));
                    items.for_each(|item| _ = runs[item].fetch_add(1, Relaxed));
                });
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1), "job {job} on {threads} threads");
            }
        }
    }

    #[test]
    fn a_worker_that_is_held_up_loses_the_rest_of_its_share() {
        let (mut pool, finished) = (ThreadPool::new(2, false).unwrap(), AtomicUsize::new(0));
        pool.run(10, 1, &|items| {
            while items.start == 0 && finished.load(SeqCst) < 9 {
                thread::yield_now();
            }
            finished.fetch_add(1, SeqCst);
        });
        assert_eq!(finished.into_inner(), 10);
    }

    #[test]
    fn idle_helpers_fall_asleep_even_if_they_spin() {
        let mut pool = ThreadPool::new(3, true).unwrap();
        pool.run(100, 1, &|_| ());
        let deadline = Instant::now() + Duration::from_secs(60);
        while pool.shared.started.0.sleepers.load(SeqCst) < 2 {
            assert!(Instant::now() < deadline, "a helper is still awake");
            thread::yield_now();
        }
    }
}
