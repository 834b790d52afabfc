//! The watchdog, which tells a busy worker from a stuck one. One step can take minutes, so it looks for progress within
//! a step: processor time used, and layers finished.

use std::os::unix::thread::JoinHandleExt;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use baton_scheduler::{CommandId, Report};

use crate::threads;

/// How often a rank that is computing reports that it is busy.
pub(crate) const INTERVAL: Duration = Duration::from_millis(500);
/// A thread that uses less processor time than this in an interval is only waking to wait again.
const MIN_BUSY_TIME: Duration = Duration::from_millis(1);

/// Calls `busy` after each interval in which `thread` has computed, until the thread ends.
pub(crate) fn watch(thread: JoinHandle<()>, busy: impl Fn() + Send + 'static) {
    let run = move || {
        let mut before = Duration::ZERO;
        while let Some(used) = processor_time(&thread) {
            if used - std::mem::replace(&mut before, used) >= MIN_BUSY_TIME {
                busy();
            }
            std::thread::sleep(INTERVAL);
        }
    };
    threads::spawn("watchdog", run);
}

/// Returns `None` once the thread has ended.
fn processor_time(thread: &JoinHandle<()>) -> Option<Duration> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: the handle keeps the thread's id valid, and both pointers are to locals.
    let read = unsafe {
        libc::pthread_getcpuclockid(thread.as_pthread_t(), &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    (read && !thread.is_finished()).then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// How long a step may show no progress.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// If no rank computes for this long, the worker is unhealthy.
    pub stall: Duration,
    /// If no rank finishes a layer for this long, the worker exits.
    pub watchdog: Duration,
}

/// Tracks the progress of the steps in flight, on the leader. If one rank hangs, the others soon wait for it, so all
/// reports stop.
pub(crate) struct Watchdog {
    timeouts: Timeouts,
    ranks: usize,
    /// Each step in flight, once for each rank that has yet to finish it.
    unfinished: Vec<CommandId>,
    last_work: Instant,
    last_layer: Instant,
}

impl Watchdog {
    pub fn new(timeouts: Timeouts, ranks: usize) -> Self {
        Self { timeouts, ranks, unfinished: Vec::new(), last_work: Instant::now(), last_layer: Instant::now() }
    }

    pub fn on_step_issued(&mut self, step: CommandId, now: Instant) {
        if self.unfinished.is_empty() {
            (self.last_work, self.last_layer) = (now, now);
        }
        self.unfinished.extend(std::iter::repeat_n(step, self.ranks));
    }

    pub fn on_report(&mut self, report: &Report, now: Instant) {
        match report {
            Report::Busy => self.last_work = now,
            Report::Layers(..) => (self.last_work, self.last_layer) = (now, now),
            Report::Finished(id, _) => {
                if let Some(at) = self.unfinished.iter().position(|step| step == id) {
                    self.unfinished.swap_remove(at);
                    (self.last_work, self.last_layer) = (now, now);
                }
            }
            Report::Divergence(..) => {}
        }
    }

    /// When the worker counts as stalled, unless a report comes first.
    pub fn stalls_at(&self) -> Option<Instant> {
        (!self.unfinished.is_empty()).then(|| self.last_work + self.timeouts.stall)
    }

    /// When the worker must exit, unless a layer finishes first.
    pub fn expires_at(&self) -> Option<Instant> {
        (!self.unfinished.is_empty()).then(|| self.last_layer + self.timeouts.watchdog)
    }
}

#[cfg(test)]
mod tests {
    use baton_scheduler::Outcome;

    use super::*;

    #[test]
    fn computing_puts_off_a_stall_and_only_a_layer_puts_off_the_end() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut watchdog =
            Watchdog::new(Timeouts { stall: Duration::from_secs(3), watchdog: Duration::from_secs(60) }, 2);
        watchdog.on_step_issued(CommandId(7), at(100));
        let mut after = |report, seconds| {
            watchdog.on_report(&report, at(seconds));
            watchdog.stalls_at().zip(watchdog.expires_at())
        };
        assert_eq!(after(Report::Finished(CommandId(8), Outcome::Done), 101), Some((at(103), at(160))));
        assert_eq!(after(Report::Busy, 102), Some((at(105), at(160))));
        assert_eq!(after(Report::Layers(CommandId(7), 1), 104), Some((at(107), at(164))));
        assert_eq!(after(Report::Finished(CommandId(7), Outcome::Done), 105), Some((at(108), at(165))));
        assert_eq!(after(Report::Finished(CommandId(7), Outcome::Done), 106), None);
    }
}
