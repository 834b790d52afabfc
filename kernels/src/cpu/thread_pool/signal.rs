//! How a compute thread waits: it spins for a moment, prefetching weights, and then sleeps.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::cpu::prefetch::Prefetcher;

/// How long a waiting thread spins. It covers the serial parts of a pass and the gap between two passes.
const SPIN: Duration = Duration::from_micros(100);

/// Where threads wait for a condition on `SeqCst` atomics. Notifying costs one load unless somebody is asleep.
#[derive(Default)]
pub struct Signal {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    wake: Condvar,
}

impl Signal {
    pub fn wait(&self, spin: Option<&mut Prefetcher>, ready: impl Fn() -> bool) {
        if ready() || spin.is_some_and(|prefetch| spin_until(&ready, prefetch)) {
            return;
        }
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        self.sleepers.fetch_add(1, SeqCst);
        let _guard = self.wake.wait_while(guard, |()| !ready());
        self.sleepers.fetch_sub(1, SeqCst);
    }

    pub fn has_sleepers(&self) -> bool {
        self.sleepers.load(SeqCst) > 0
    }

    pub fn notify(&self) {
        if self.has_sleepers() {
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
