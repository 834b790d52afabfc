use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::*;

/// Allows as many threads as a function says.
struct Allowing<F>(F);

impl<F: FnMut() -> usize + Send> CoreShare for Allowing<F> {
    fn begin_pass(&mut self, _: bool) {}

    fn allowance(&mut self) -> Allowance {
        Allowance { threads: self.0(), spin: false }
    }

    fn end_pass(&mut self) {}
}

fn wait_until(what: &str, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::yield_now();
    }
}

fn check_jobs(pool: &mut ThreadPool) {
    for job in 0..2000 {
        let runs: Vec<AtomicUsize> = (0..job % 97).map(|_| 0.into()).collect();
        pool.run(runs.len(), 1 + job % 5, &|items| {
            assert!((1..=1 + job % 5).contains(&items.len()));
            items.for_each(|item| _ = runs[item].fetch_add(1, Relaxed));
        });
        assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1), "job {job} on {} threads", pool.threads());
    }
}

#[test]
fn every_item_of_every_job_runs_once_before_the_job_returns() {
    for (threads, spin) in [(1, false), (2, true), (5, false)] {
        check_jobs(&mut ThreadPool::new(threads, spin).unwrap());
    }
}

#[test]
fn every_item_runs_once_however_the_allowance_changes() {
    let (mut pool, mut allowances) = (ThreadPool::new(5, false).unwrap(), [5, 1, 3, 9, 2, 0, 4].into_iter().cycle());
    pool.share_cores(Box::new(Allowing(move || allowances.next().unwrap())));
    check_jobs(&mut pool);
}

#[test]
fn a_helper_leaves_a_job_after_its_task_when_the_allowance_shrinks_and_comes_back_when_it_grows() {
    let (mut pool, allowed) = (ThreadPool::new(2, false).unwrap(), Arc::new(AtomicUsize::new(2)));
    let (shared, allowance) = (Arc::clone(&pool.shared), Arc::clone(&allowed));
    pool.share_cores(Box::new(Allowing(move || allowance.load(SeqCst))));
    let (owner, helped) = (thread::current().id(), Mutex::new(Vec::new()));
    let task = |items: Range<usize>| {
        if thread::current().id() == owner {
            wait_until("the helper has begun", || !helped.lock().unwrap().is_empty());
            allowed.store(1, SeqCst);
        } else {
            helped.lock().unwrap().push(items.start);
            wait_until("the allowance has shrunk", || shared.threads.load(SeqCst) == 1);
        }
        if items.start == 49 {
            wait_until("the helper sleeps", || shared.lanes[1].started.0.has_sleepers());
        }
    };
    for _ in 0..2 {
        allowed.store(2, SeqCst);
        pool.begin_pass(false);
        pool.run(100, 1, &task);
        assert_eq!(mem::take(&mut *helped.lock().unwrap()), [50]);
    }
}

#[test]
fn a_worker_that_is_held_up_loses_the_rest_of_its_share() {
    let (mut pool, finished) = (ThreadPool::new(2, false).unwrap(), AtomicUsize::new(0));
    pool.run(10, 1, &|items| {
        wait_until("the others are finished", || items.start > 0 || finished.load(SeqCst) == 9);
        finished.fetch_add(1, SeqCst);
    });
    assert_eq!(finished.into_inner(), 10);
}

#[test]
fn idle_helpers_fall_asleep_even_if_they_spin() {
    let mut pool = ThreadPool::new(3, true).unwrap();
    pool.run(100, 1, &|_| ());
    wait_until("the helpers sleep", || pool.shared.lanes[1..].iter().all(|lane| lane.started.0.has_sleepers()));
}
