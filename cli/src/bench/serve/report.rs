//! The results, as a table or as JSON.

use std::collections::BTreeMap;

use anyhow::ensure;
use serde::Serialize;
use serde_json::{Value, json};

use super::pace::Pace;
use super::search::Goodput;
use super::summary::{Distribution, GOOD_PERCENT, Limits, Summary};
use crate::table::{columns, one_line};
use crate::units::{count, or_dash, percent, time};

/// The most causes of failure that the table shows. The JSON has them all.
const MAX_CAUSES: usize = 5;

#[derive(Serialize)]
pub struct Report {
    pub url: String,
    pub model: String,
    pub load: String,
    pub seed: u64,
    pub limits: Limits,
    /// The goodput, if it was searched for.
    pub goodput: Option<Goodput>,
    /// The only run, or each run of a search.
    pub runs: Vec<Summary>,
}

impl Report {
    pub fn json(&self, has_timelines: bool) -> Value {
        let mut report = json!(self);
        for (at, run) in self.runs.iter().enumerate().filter(|_| has_timelines) {
            report["runs"][at]["timelines"] = json!(run.timelines);
        }
        report
    }

    pub fn table(&self) -> String {
        let Self { url, load, seed, .. } = self;
        let heading = format!("Server:     {url}, {}\nLoad:       {load}, seed {seed}\n", one_line(&self.model));
        let body = match &self.goodput {
            Some(goodput) => self.search_table(goodput),
            None => self.run_table(&self.runs[0]),
        };
        heading + &body + &self.problems()
    }

    /// A search overloads the server on purpose, so failures do not fail it.
    pub fn exit_status(&self) -> anyhow::Result<()> {
        match (&self.goodput, &self.runs[0]) {
            (Some(goodput), _) => ensure!(
                goodput.requests_per_second.is_some(),
                "no rate met the limits; raise them, lower --rate, or send more --requests"
            ),
            (None, run) => ensure!(run.failed == 0, "{} of {} requests failed", run.failed, run.sent),
        }
        Ok(())
    }

    fn run_table(&self, run: &Summary) -> String {
        let Summary { pace, completed, failed, seconds, .. } = run;
        let [requests, prompts, output] =
            [run.requests_per_second, run.prompt_tokens_per_second, run.output_tokens_per_second].map(count);
        let hits = run.hit_rate.map_or("not reported".into(), |rate| format!("{:.1}% of prompt tokens", 100.0 * rate));
        let mut text = format!(
            "Requests:   {completed} completed and {failed} failed in {} ({pace})\n\
             Throughput: {requests} requests, {prompts} prompt tokens and {output} output tokens a second\n\
             Cache hits: {hits}\n",
            time(*seconds),
        );
        if self.limits.max_ttft.or(self.limits.max_tpot).is_some() {
            text += &format!("In limits:  {} of {} requests\n", run.within_limits, run.sent);
        }
        let row = |(name, distribution): (&str, &Option<Distribution>)| {
            let times = distribution.as_ref().map(|it| [it.mean, it.p50, it.p90, it.p99, it.max]);
            let [mean, p50, p90, p99, max] = std::array::from_fn(|at| or_dash(times.map(|times| times[at]), time));
            [name.to_owned(), mean, p50, p90, p99, max]
        };
        let rows = [
            ("Time to first token", &run.ttft),
            ("Time per output token", &run.tpot),
            ("Inter-token latency", &run.itl),
            ("Whole request", &run.latency),
        ];
        text + "\n" + &columns(["", "MEAN", "P50", "P90", "P99", "MAX"], rows.into_iter().map(row), 1..6)
    }

    fn search_table(&self, goodput: &Goodput) -> String {
        let row = |run: &Summary| {
            let p90 = |distribution: &Option<Distribution>| {
                or_dash(distribution.as_ref().map(|distribution| distribution.p90), time)
            };
            let rate = |rate: f64| format!("{rate:.2}");
            [
                or_dash(if let Pace::Rate(asked) = run.pace { Some(asked) } else { None }, rate),
                or_dash(run.sustained_per_second(), rate),
                format!("{}/{}", run.within_limits, run.sent),
                run.failed.to_string(),
                p90(&run.ttft),
                p90(&run.tpot),
                or_dash(run.hit_rate, percent),
                if run.passes() { "passes" } else { "misses" }.to_owned(),
            ]
        };
        let headings = ["RATE", "SUSTAINED", "IN LIMITS", "FAILED", "P90 TTFT", "P90 TPOT", "HITS", "RESULT"];
        let found = match (goodput.requests_per_second, goodput.failing_rate) {
            (Some(rate), Some(_)) => format!("{rate:.2} requests a second"),
            (Some(rate), None) => format!("at least {rate:.2} requests a second: this load never missed the limits"),
            (None, _) => "none".to_owned(),
        };
        let [ttft, tpot] = [self.limits.max_ttft, self.limits.max_tpot].map(|limit| or_dash(limit, time));
        let table = columns(headings, self.runs.iter().map(row), 0..7);
        format!(
            "Limits:     {GOOD_PERCENT}% within {ttft} to first token and {tpot} a token\nGoodput:    {found}\n\n{table}"
        )
    }

    fn problems(&self) -> String {
        let mut causes = BTreeMap::<_, usize>::new();
        self.runs.iter().flat_map(|run| &run.failures).for_each(|(cause, n)| *causes.entry(cause).or_default() += n);
        let mut causes: Vec<_> = causes.into_iter().collect();
        causes.sort_by_key(|&(_, requests)| std::cmp::Reverse(requests));
        let (shown, rest) = causes.split_at(causes.len().min(MAX_CAUSES));
        let mut text: String = shown.iter().map(|(cause, n)| format!("{n} failed: {}\n", one_line(cause))).collect();
        if !rest.is_empty() {
            text += &format!(
                "{} failed for other causes, which --json lists\n",
                rest.iter().map(|(_, n)| n).sum::<usize>()
            );
        }
        if let Some(advice) = causes.iter().find_map(|(cause, _)| advice(cause)) {
            text += &format!("{advice}\n");
        }
        match self.runs.iter().map(|run| run.short).sum::<usize>() {
            0 => {}
            short => text += &format!("{short} answers were shorter than asked for, so the load was lighter\n"),
        }
        if text.is_empty() { text } else { format!("\n{text}") }
    }
}

/// What to change, if a failure's cause suggests something.
pub fn advice(cause: &str) -> Option<&'static str> {
    cause.contains("vocabulary").then_some("If the model's vocabulary is small, choose ids within it with --token-ids")
}
