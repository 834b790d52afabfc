//! What happened between polls.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use baton_server::{ClusterStatus, WorkerStatus, WorkerTotals};

use super::metrics::Metrics;

/// Rates and quantiles are over this time, or over one interval if that is longer.
const WINDOW_SECONDS: f64 = 10.0;
/// More than a wide terminal can chart.
const MAX_INTERVALS: usize = 400;

pub struct Sample {
    pub at: Instant,
    pub status: ClusterStatus,
    pub metrics: Metrics,
}

/// The growth of the counters over some time.
#[derive(Default)]
pub struct Activity {
    pub seconds: f64,
    pub metrics: Metrics,
    /// By URL, for the workers that were the same process at both ends of an interval.
    pub workers: HashMap<String, WorkerTotals>,
}

impl Activity {
    fn between(earlier: &Sample, later: &Sample) -> Option<Self> {
        let before: HashMap<_, _> = earlier.status.workers.iter().map(|worker| (&worker.url, worker)).collect();
        let growth = |worker: &WorkerStatus| {
            let before = before.get(&worker.url).filter(|before| before.pid.is_some() && before.pid == worker.pid)?;
            Some((worker.url.clone(), combine(&worker.totals, &before.totals, u64::checked_sub)?))
        };
        Some(Self {
            seconds: (later.at - earlier.at).as_secs_f64(),
            metrics: later.metrics.since(&earlier.metrics)?,
            workers: later.status.workers.iter().filter_map(growth).collect(),
        })
    }

    pub fn rate(&self, count: f64) -> Option<f64> {
        (self.seconds > 0.0).then(|| count / self.seconds)
    }

    /// The rate of a counter, summed over the workers.
    pub fn workers_rate(&self, count: fn(&WorkerTotals) -> u64) -> Option<f64> {
        self.rate(self.workers.values().fold(0.0, |sum, totals| sum + count(totals) as f64))
    }
}

fn combine(a: &WorkerTotals, b: &WorkerTotals, operation: fn(u64, u64) -> Option<u64>) -> Option<WorkerTotals> {
    Some(WorkerTotals {
        computed_tokens: operation(a.computed_tokens, b.computed_tokens)?,
        output_tokens: operation(a.output_tokens, b.output_tokens)?,
        device_tokens: operation(a.device_tokens, b.device_tokens)?,
        host_tokens: operation(a.host_tokens, b.host_tokens)?,
        storage_tokens: operation(a.storage_tokens, b.storage_tokens)?,
        peer_tokens: operation(a.peer_tokens, b.peer_tokens)?,
        transferred_tokens: operation(a.transferred_tokens, b.transferred_tokens)?,
        transferred_bytes: operation(a.transferred_bytes, b.transferred_bytes)?,
    })
}

#[derive(Default)]
pub struct History {
    /// `None` until the first poll has ended.
    pub latest: Option<anyhow::Result<Sample>>,
    /// Oldest first. An outage or a restart is an interval of no time.
    pub intervals: VecDeque<Activity>,
}

impl History {
    pub fn add(&mut self, sample: anyhow::Result<Sample>) {
        let interval = match (&self.latest, &sample) {
            (Some(Ok(earlier)), Ok(later)) => Activity::between(earlier, later),
            _ => None,
        };
        if self.intervals.len() == MAX_INTERVALS {
            self.intervals.pop_front();
        }
        self.intervals.push_back(interval.unwrap_or_default());
        self.latest = Some(sample);
    }

    /// The last few seconds, but nothing from before an outage or a restart.
    pub fn recent(&self) -> Activity {
        let mut sum = Activity::default();
        for interval in self.intervals.iter().rev() {
            if interval.seconds == 0.0 || sum.seconds >= WINDOW_SECONDS {
                break;
            }
            sum.seconds += interval.seconds;
            sum.metrics.add(&interval.metrics);
            for (url, totals) in &interval.workers {
                let so_far = sum.workers.entry(url.clone()).or_default();
                *so_far = combine(so_far, totals, u64::checked_add).unwrap_or_default();
            }
        }
        sum
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::metrics::OUTPUT_TOKENS;
    use super::*;

    /// The frontend's and the workers' rates after polls of (second, the frontend's count, the worker's pid, its count).
    fn rates(polls: &[(u64, u64, Option<u32>, u64)]) -> [Option<f64>; 2] {
        let (start, mut history) = (Instant::now(), History::default());
        for &(second, sent, pid, computed_tokens) in polls {
            let totals = WorkerTotals { computed_tokens, ..WorkerTotals::default() };
            history.add(Ok(Sample {
                at: start + Duration::from_secs(second),
                status: ClusterStatus { workers: vec![WorkerStatus { pid, totals, ..WorkerStatus::default() }] },
                metrics: Metrics::parse(&format!("{OUTPUT_TOKENS} {sent}")),
            }));
        }
        let recent = history.recent();
        [recent.rate(recent.metrics.total(OUTPUT_TOKENS)), recent.workers_rate(|totals| totals.computed_tokens)]
    }

    #[test]
    fn rates_are_over_the_last_ten_seconds() {
        assert_eq!(rates(&[(0, 900, Some(1), 900)]), [None, None]);
        let polls = [(0, 0, Some(1), 0), (5, 900, Some(1), 900), (10, 910, Some(1), 920), (15, 930, Some(1), 950)];
        assert_eq!(rates(&polls), [Some(3.0), Some(5.0)]);
    }

    #[test]
    fn a_restart_of_the_server_begins_the_rates_again() {
        let polls = [(0, 0, Some(1), 0), (1, 900, Some(1), 900), (2, 5, Some(2), 5), (3, 7, Some(2), 8)];
        assert_eq!(rates(&polls), [Some(2.0), Some(3.0)]);
    }

    #[test]
    fn a_worker_that_returns_or_restarts_makes_no_spike() {
        for (pid, count) in [(None, 0), (Some(2), 10), (Some(1), 5000)] {
            assert_eq!(rates(&[(0, 0, pid, count), (1, 0, Some(1), 900), (2, 0, Some(1), 904)])[1], Some(2.0));
        }
    }
}
