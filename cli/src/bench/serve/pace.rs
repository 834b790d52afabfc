//! When requests are sent.

use std::fmt;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde::Serialize;

use super::load::Request;
use super::positive;

#[derive(clap::Args)]
#[group(id = "pace_flags", multiple = false)]
pub struct Flags {
    /// Keep this many requests in flight [default: 1, but for a trace]
    #[arg(long, value_name = "N", value_parser = positive())]
    concurrency: Option<usize>,
    /// Send this many requests a second, at random times, however many are in flight
    #[arg(long, value_parser = parse_factor, allow_negative_numbers = true)]
    pub rate: Option<f64>,
    /// Follow a trace's timestamps, this many times as fast [default: 1]
    #[arg(long, value_name = "FACTOR", requires = "trace", value_parser = parse_factor, allow_negative_numbers = true)]
    pub speedup: Option<f64>,
}

fn parse_factor(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value| (0.001..=1e6).contains(value)).ok_or("it must be a number from 0.001 to 1000000")
}

impl Flags {
    pub fn pace(&self, is_trace: bool) -> Pace {
        match (self.concurrency, self.rate) {
            (_, Some(rate)) => Pace::Rate(rate),
            (None, None) if is_trace => Pace::Speedup(self.speedup.unwrap_or(1.0)),
            (concurrency, None) => Pace::Concurrency(concurrency.unwrap_or(1)),
        }
    }
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Pace {
    Concurrency(usize),
    Rate(f64),
    Speedup(f64),
}

impl Pace {
    pub fn most_in_flight(self) -> usize {
        if let Self::Concurrency(requests) = self { requests } else { usize::MAX }
    }

    /// The earliest time of each request, in rising order from zero.
    pub fn due_times(self, requests: &[Request], seed: u64) -> Vec<Duration> {
        let seconds = match self {
            Self::Concurrency(_) => vec![0.0; requests.len()],
            Self::Rate(rate) => arrivals(requests.len(), rate, seed),
            Self::Speedup(factor) => requests.iter().map(|request| request.seconds / factor).collect(),
        };
        seconds.into_iter().map(Duration::from_secs_f64).collect()
    }
}

/// A Poisson process, given that its mean gap came out at exactly `1 / rate`: the times between its ends are uniform.
fn arrivals(count: usize, rate: f64, seed: u64) -> Vec<f64> {
    let (mut rng, span) = (SmallRng::seed_from_u64(!seed), count.saturating_sub(1) as f64 / rate);
    let inner = std::iter::repeat_with(|| span * rng.random::<f64>());
    let mut times: Vec<_> = [0.0, span].into_iter().chain(inner).take(count).collect();
    times.sort_by(f64::total_cmp);
    times
}

impl fmt::Display for Pace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Concurrency(requests) => write!(f, "{requests} at a time"),
            Self::Rate(rate) => write!(f, "{} a second", (rate * 1e3).round() / 1e3),
            Self::Speedup(factor) => write!(f, "{factor}x the trace's pace"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrivals_have_the_rate_asked_for_and_exponential_gaps() {
        let times = arrivals(10_001, 4.0, 7);
        assert_eq!((times[0], times[10_000]), (0.0, 2500.0));
        // 1 / e of exponential gaps exceed their mean.
        let long = times.windows(2).filter(|pair| pair[1] - pair[0] > 0.25).count();
        assert!((3550..3810).contains(&long), "{long}");
    }
}
