//! Tells a busy worker from a stuck one. One step can take minutes, so only signs of work within a step can do that.

use std::os::unix::thread::JoinHandleExt;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use baton_scheduler::{CommandId, Report};

use crate::threads;

/// How often a rank that is computing says so.
pub(crate) const INTERVAL: Duration = Duration::from_millis(500);
/// Less processor time than this in an interval is a thread that only wakes to wait again.
const LEAST_WORK: Duration = Duration::from_millis(1);

/// Calls `busy` after each interval in which `thread` has computed, until it ends.
pub(crate) fn watch(thread: JoinHandle<()>, busy: impl Fn() + Send + 'static) {
    let run = move || {
        let mut before = Duration::ZERO;
        while let Some(used) = processor_time(&thread) {
            if used - std::mem::replace(&mut before, used) >= LEAST_WORK {
                busy();
            }
            std::thread::sleep(INTERVAL);
        }
    };
    threads::spawn("pulse", run);
}

/// None once the thread has ended.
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
    /// With no rank computing, before the worker is unhealthy.
    pub stall: Duration,
    /// With no rank finishing a layer, before it ends.
    pub watchdog: Duration,
}

/// The leader's view of its steps in flight. If one rank sticks, the others soon wait for it and all fall silent.
pub(crate) struct Pulse {
    patience: Timeouts,
    ranks: usize,
    /// Each step, once for each rank that has yet to finish it.
    owed: Vec<CommandId>,
    last_work: Instant,
    last_layer: Instant,
}

impl Pulse {
    pub fn new(patience: Timeouts, ranks: usize) -> Self {
        Self { patience, ranks, owed: Vec::new(), last_work: Instant::now(), last_layer: Instant::now() }
    }

    pub fn issued(&mut self, step: CommandId, now: Instant) {
        if self.owed.is_empty() {
            (self.last_work, self.last_layer) = (now, now);
        }
        self.owed.extend(std::iter::repeat_n(step, self.ranks));
    }

    pub fn heard(&mut self, report: &Report, now: Instant) {
        match report {
            Report::Busy => self.last_work = now,
            Report::Layers(..) => (self.last_work, self.last_layer) = (now, now),
            Report::Finished(id, _) => {
                if let Some(at) = self.owed.iter().position(|step| step == id) {
                    self.owed.swap_remove(at);
                    (self.last_work, self.last_layer) = (now, now);
                }
            }
            Report::Divergence(..) => {}
        }
    }

    /// When the worker counts as stalled, unless something is heard first.
    pub fn stalls_at(&self) -> Option<Instant> {
        (!self.owed.is_empty()).then(|| self.last_work + self.patience.stall)
    }

    /// When it is to end.
    pub fn ends_at(&self) -> Option<Instant> {
        (!self.owed.is_empty()).then(|| self.last_layer + self.patience.watchdog)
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
        let mut pulse = Pulse::new(Timeouts { stall: Duration::from_secs(3), watchdog: Duration::from_secs(60) }, 2);
        pulse.issued(CommandId(7), at(100));
        let mut after = |report, seconds| {
            pulse.heard(&report, at(seconds));
            pulse.stalls_at().zip(pulse.ends_at())
        };
        assert_eq!(after(Report::Finished(CommandId(8), Outcome::Done), 101), Some((at(103), at(160))));
        assert_eq!(after(Report::Busy, 102), Some((at(105), at(160))));
        assert_eq!(after(Report::Layers(CommandId(7), 1), 104), Some((at(107), at(164))));
        assert_eq!(after(Report::Finished(CommandId(7), Outcome::Done), 105), Some((at(108), at(165))));
        assert_eq!(after(Report::Finished(CommandId(7), Outcome::Done), 106), None);
    }
}
