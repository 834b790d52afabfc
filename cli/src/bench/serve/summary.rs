//! The figures of one run.

use std::collections::BTreeMap;

use serde::Serialize;

use super::pace::Pace;
use super::request::Timeline;

/// The share of requests that must meet the limits for a rate to count as goodput.
pub const GOOD_PERCENT: usize = 90;

pub fn is_enough(good: usize, of: usize) -> bool {
    100 * good >= GOOD_PERCENT * of
}

#[derive(Clone, Copy, clap::Args, Serialize)]
pub struct Limits {
    /// The limit on a request's time to first token
    #[arg(long, value_name = "SECONDS", value_parser = parse_limit)]
    pub max_ttft: Option<f64>,
    /// The limit on a request's mean time per output token, after the first
    #[arg(long, value_name = "SECONDS", value_parser = parse_limit)]
    pub max_tpot: Option<f64>,
}

fn parse_limit(text: &str) -> Result<f64, String> {
    baton_daemon::parse_seconds(text).map(|limit| limit.as_secs_f64())
}

impl Limits {
    pub fn are_met_by(self, timeline: &Timeline) -> bool {
        let within = |time: Option<f64>, limit: Option<f64>| time.zip(limit).is_none_or(|(time, limit)| time <= limit);
        // The delay in sending counts too. Otherwise a slow server would be sent less, and meet the limits at any rate.
        let waited = timeline.ttft().map(|ttft| timeline.late + ttft);
        timeline.error.is_none() && within(waited, self.max_ttft) && within(timeline.tpot(), self.max_tpot)
    }
}

/// A distribution of times, in seconds. Percentiles are by nearest rank.
#[derive(Serialize)]
pub struct Distribution {
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
    #[serde(skip)]
    sorted: Vec<f64>,
}

impl Distribution {
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut sorted: Vec<_> = values.collect();
        sorted.sort_by(f64::total_cmp);
        let (max, mean) = (*sorted.last()?, sorted.iter().sum::<f64>() / sorted.len() as f64);
        let [p50, p90, p99] = [500, 900, 990].map(|permille| rank(&sorted, permille));
        Some(Self { mean, p50, p90, p99, max, sorted })
    }

    pub fn at_permille(&self, permille: usize) -> f64 {
        rank(&self.sorted, permille)
    }
}

fn rank(sorted: &[f64], permille: usize) -> f64 {
    sorted[(sorted.len() * permille).div_ceil(1000).saturating_sub(1)]
}

/// Rates and latencies are those of the requests that completed.
#[derive(Serialize)]
pub struct Summary {
    pub pace: Pace,
    pub planned: usize,
    /// Fewer than were planned, if a search gave this rate up.
    pub sent: usize,
    pub completed: usize,
    pub failed: usize,
    /// The number of failures for each cause.
    pub failures: BTreeMap<String, usize>,
    /// Completed with fewer tokens than were asked for.
    pub short: usize,
    pub within_limits: usize,
    pub seconds: f64,
    /// Below the rate asked for when turns wait for the turns before them, or this client cannot keep up.
    pub sent_per_second: Option<f64>,
    pub requests_per_second: f64,
    pub prompt_tokens_per_second: f64,
    pub output_tokens_per_second: f64,
    /// `None` if the server never says what was cached.
    pub hit_rate: Option<f64>,
    pub ttft: Option<Distribution>,
    pub tpot: Option<Distribution>,
    pub itl: Option<Distribution>,
    pub latency: Option<Distribution>,
    /// Each request's timeline, in the order sent.
    #[serde(skip)]
    pub timelines: Vec<Timeline>,
}

impl Summary {
    pub fn new(pace: Pace, planned: usize, mut timelines: Vec<Timeline>, limits: Limits) -> Self {
        timelines.sort_by(|a, b| a.sent.total_cmp(&b.sent));
        let completed = || timelines.iter().filter(|timeline| timeline.error.is_none());
        let sum = |of: fn(&Timeline) -> u64| completed().fold(0.0, |sum, timeline| sum + of(timeline) as f64);
        let mut failures = BTreeMap::new();
        for error in timelines.iter().filter_map(|timeline| timeline.error.clone()) {
            *failures.entry(error).or_default() += 1;
        }
        let seconds = timelines.iter().fold(f64::MIN_POSITIVE, |end, timeline| end.max(timeline.ended));
        let (prompt_tokens, cached_tokens) = (sum(|it| it.prompt_tokens), sum(|it| it.cached_tokens.unwrap_or(0)));
        Self {
            pace,
            planned,
            sent: timelines.len(),
            completed: completed().count(),
            failed: failures.values().sum(),
            failures,
            short: completed().filter(|timeline| timeline.output_tokens < timeline.wanted_tokens).count(),
            within_limits: timelines.iter().filter(|timeline| limits.are_met_by(timeline)).count(),
            seconds,
            sent_per_second: timelines
                .iter()
                .enumerate()
                .skip(1)
                .next_back()
                .map(|(gaps, last)| gaps as f64 / last.sent),
            requests_per_second: sum(|_| 1) / seconds,
            prompt_tokens_per_second: prompt_tokens / seconds,
            output_tokens_per_second: sum(|timeline| timeline.output_tokens) / seconds,
            hit_rate: completed().any(|it| it.cached_tokens.is_some()).then(|| cached_tokens / prompt_tokens),
            ttft: Distribution::of(completed().filter_map(Timeline::ttft)),
            tpot: Distribution::of(completed().filter_map(Timeline::tpot)),
            itl: Distribution::of(completed().flat_map(Timeline::gaps)),
            latency: Distribution::of(completed().map(|timeline| timeline.ended - timeline.sent)),
            timelines,
        }
    }

    pub fn passes(&self) -> bool {
        is_enough(self.within_limits, self.planned)
    }

    /// The lower of the rates of sending and of completion, so that a burst which a queue absorbed does not count.
    pub fn sustained_per_second(&self) -> Option<f64> {
        self.sent_per_second.map(|sent| sent.min(self.requests_per_second))
    }

    /// The share of the requests that were sent which met the limits.
    pub fn share_within_limits(&self) -> f64 {
        self.within_limits as f64 / self.sent as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_misses_the_limits_and_adds_nothing_to_rates_or_latencies() {
        let timeline = |sent: f64, ttft: f64, gap: f64| Timeline {
            sent,
            events: vec![sent + ttft, sent + ttft + gap],
            ended: 10.0,
            prompt_tokens: 100,
            cached_tokens: Some(25),
            output_tokens: 2,
            ..Timeline::default()
        };
        let failed = Timeline { error: Some("lost".into()), ..timeline(6.0, 0.5, 0.5) };
        let timelines = vec![failed, timeline(0.0, 1.0, 1.0), timeline(1.0, 3.0, 1.0), timeline(2.0, 2.0, 4.0)];
        let run = Summary::new(Pace::Rate(1.0), 4, timelines, Limits { max_ttft: Some(2.0), max_tpot: Some(1.0) });
        assert_eq!((run.completed, run.failed, run.within_limits, run.hit_rate), (3, 1, 1, Some(0.25)));
        assert_eq!((run.sent_per_second, run.requests_per_second, run.output_tokens_per_second), (Some(0.5), 0.3, 0.6));
        assert_eq!(run.sustained_per_second(), Some(0.3));
        assert_eq!(run.ttft.unwrap().sorted, [1.0, 2.0, 3.0]);
    }

    #[test]
    fn a_request_that_was_sent_late_has_that_much_less_time() {
        let is_met = |late| {
            let limits = Limits { max_ttft: Some(1.0), max_tpot: None };
            limits.are_met_by(&Timeline { late, events: vec![0.5], ..Timeline::default() })
        };
        assert!(is_met(0.4) && !is_met(0.6));
    }

    #[test]
    fn percentiles_are_nearest_ranks_and_ninety_percent_is_enough() {
        let distribution = Distribution::of((1..=200).rev().map(f64::from)).unwrap();
        assert_eq!(
            [distribution.mean, distribution.p50, distribution.p90, distribution.p99, distribution.max],
            [100.5, 100.0, 180.0, 198.0, 200.0]
        );
        assert!(is_enough(9, 10) && !is_enough(89, 99));
    }
}
