//! `baton status`.

use std::ops::Range;

use baton_server::{ClusterStatus, Memory, WorkerStatus};

use crate::client::{BlockingClient, Target};
use crate::table::{columns, one_line};
use crate::terminal;

const HEADINGS: [&str; 11] =
    ["ROLE", "URL", "STATE", "PID", "RUNNING", "WAITING", "HAND-OFFS", "FREE PAGES", "CACHED", "HELD", "MODEL"];
/// The columns that hold numbers.
const RIGHT_ALIGNED: Range<usize> = 3..10;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let client = BlockingClient::new(&args.target)?;
    let json = client.get("status")?;
    let status: ClusterStatus = client.parse(&json)?;
    // The JSON is the server's own, so that a newer server's fields reach scripts.
    terminal::print(&if args.json { format!("{json:#}\n") } else { table(&status) })
}

fn table(status: &ClusterStatus) -> String {
    if status.workers.is_empty() {
        return "No workers yet: the cluster is starting.\n".to_owned();
    }
    let mut text = columns(HEADINGS, status.workers.iter().map(row), RIGHT_ALIGNED);
    for worker in &status.workers {
        for problem in [&worker.error, &worker.mismatch].into_iter().flatten() {
            text += &format!("\n{} {}: {}\n", worker.role, one_line(&worker.url), one_line(problem));
        }
    }
    text
}

/// A worker's state in one word.
pub fn state(worker: &WorkerStatus) -> &'static str {
    match (worker.healthy, &worker.mismatch) {
        (false, _) => "down",
        _ if worker.draining && worker.requests + worker.rooms == 0 => "drained",
        _ if worker.draining => "draining",
        _ if worker.released != Memory::default() => "released",
        _ if worker.paused => "paused",
        (true, Some(_)) => "mismatch",
        (true, None) => "healthy",
    }
}

fn row(worker: &WorkerStatus) -> [String; HEADINGS.len()] {
    // A worker with no pid did not answer, so its zeros are not counts.
    let count = |value: usize| worker.pid.map_or("-".to_owned(), |_| value.to_string());
    [
        worker.role.to_string(),
        one_line(&worker.url),
        state(worker).to_owned(),
        count(worker.pid.unwrap_or_default() as usize),
        count(worker.running),
        count(worker.waiting),
        count(worker.rooms),
        count(worker.pages.free),
        count(worker.pages.cached),
        count(worker.pages.held),
        one_line(&worker.model),
    ]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_table_lines_up_and_says_why_a_worker_is_down() {
        let status = json!({"workers": [
            {"url": "http://a:1", "role": "prefill", "error": "connection\nrefused"},
            {"url": "http://b:22", "role": "decode", "pid": 4242, "healthy": true, "model": "m", "running": 3,
             "pages": {"total": 4096, "free": 4000, "cached": 90, "held": 6}},
        ]});
        let expected = "\
ROLE     URL          STATE     PID  RUNNING  WAITING  HAND-OFFS  FREE PAGES  CACHED  HELD  MODEL
prefill  http://a:1   down        -        -        -          -           -       -     -
decode   http://b:22  healthy  4242        3        0          0        4000      90     6  m

prefill http://a:1: connection refused
";
        assert_eq!(table(&serde_json::from_value(status).unwrap()), expected);
    }
}
