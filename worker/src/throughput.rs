//! A worker's recent output tokens a second, for clients that cannot take the rate of a counter themselves.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const WINDOW: Duration = Duration::from_secs(5);
const MIN_INTERVAL: Duration = Duration::from_millis(500);

/// Readings of the token count, oldest first.
#[derive(Default)]
pub(crate) struct Throughput(VecDeque<(Instant, u64)>);

impl Throughput {
    /// The rate since a reading of about [`WINDOW`] ago, or since the last one if that is older.
    pub fn read(&mut self, now: Instant, total: u64) -> f64 {
        while self.0.get(1).is_some_and(|&(at, _)| now - at >= WINDOW) {
            self.0.pop_front();
        }
        if self.0.back().is_none_or(|&(at, _)| now - at >= MIN_INTERVAL) {
            self.0.push_back((now, total));
        }
        let (since, before) = self.0[0];
        total.saturating_sub(before) as f64 / (now - since).max(MIN_INTERVAL).as_secs_f64()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_follows_the_last_seconds_however_often_it_is_read() {
        let (mut throughput, start) = (Throughput::default(), Instant::now());
        let mut read = |tenths: u64| throughput.read(start + Duration::from_millis(100 * tenths), 10 * tenths.min(100));
        let rates: Vec<f64> = (0..=200).map(&mut read).collect();
        assert_eq!([rates[0], rates[100], rates[200]], [0.0, 100.0, 0.0]);
        assert!(throughput.0.len() <= 12);
    }
}
