//! `baton bench serve`: a load on any server that has OpenAI's `/v1/completions`.
//!
//! - Prompts are token ids that follow from the seed, so no tokenizer is needed and every server gets the same work.
//! - A request that fails is counted, and misses the latency limits.

mod drive;
mod load;
mod pace;
mod plot;
mod report;
mod request;
mod search;
mod summary;
mod trace;

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};

use self::drive::Driver;
use self::load::Workload;
use self::pace::Pace;
use self::report::Report;
use self::request::Sender;
use self::search::Search;
use self::summary::{Limits, Summary};
use crate::client::{self, Target};
use crate::terminal;

/// The limit on any count that sizes a run.
const MAX_COUNT: usize = 10_000_000;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// The same seed gives the same requests, which a server may still have cached [default: a new one]
    #[arg(long)]
    seed: Option<u64>,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    /// Add each request's times to the JSON
    #[arg(long, requires = "json")]
    timelines: bool,
    /// Write a plot of the latencies, or of the search for goodput, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Load")]
    load: load::Flags,
    #[command(flatten, next_help_heading = "Pace")]
    pace: pace::Flags,
    #[command(flatten, next_help_heading = "Requests")]
    request: request::Flags,
    #[command(flatten, next_help_heading = "Goodput")]
    limits: Limits,
    /// Search for the highest rate at which 90% of requests meet both limits, starting from --rate
    #[arg(long, requires_all = ["max_ttft", "max_tpot"], conflicts_with_all = ["concurrency", "speedup"])]
    goodput: bool,
    /// Send more than --requests where a run of the search would be shorter than this. A trace is not made longer
    #[arg(long, value_name = "SECONDS", default_value = "10", requires = "goodput", value_parser = baton_daemon::parse_seconds)]
    min_duration: Duration,
    /// How often the search halves the range between a rate that passed and one that did not
    #[arg(long, value_name = "N", default_value_t = 4, requires = "goodput", value_parser = clap::value_parser!(u8).range(..=16))]
    refinements: u8,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    // The seed is small, so that it is easy to type and survives JSON.
    let seed = args.seed.unwrap_or_else(|| RandomState::new().hash_one(()) % 1_000_000_000);
    let load = Workload::new(&args.load, seed)?;
    warn_of_surprises(args, &load);
    let runtime = client::runtime()?;
    let sender = runtime.block_on(Sender::new(&args.target, &args.request))?;
    // The plot's file is opened before the run, which may be long. An older plot stays until there is a new one.
    let unwritable = |path: &PathBuf| format!("cannot write {}", path.display());
    let open = |path| File::options().create(true).append(true).open(path).with_context(|| unwritable(path));
    let _held_open = args.plot.as_ref().map(open).transpose()?;

    let (runs, goodput) = runtime.block_on(measure(args, &load, &sender))?;
    let report = Report {
        url: sender.origin(),
        model: sender.model.clone(),
        load: load.name(),
        seed,
        limits: args.limits,
        goodput,
        runs,
    };
    terminal::print(&if args.json { format!("{:#}\n", report.json(args.timelines)) } else { report.table() })?;
    if let Some(path) = &args.plot {
        fs::write(path, plot::svg(&report)?).with_context(|| unwritable(path))?;
    }
    report.exit_status()
}

fn warn_of_surprises(args: &Args, load: &Workload<'_>) {
    for (flag, is_given) in
        [("--speedup", args.pace.speedup.is_some()), ("--block-tokens", args.load.block_tokens.is_some())]
    {
        if is_given && !load.is_trace() {
            terminal::note_ignored(flag, "--trace");
        }
    }
    if let (Pace::Concurrency(asked), Some(most)) = (args.pace.pace(load.is_trace()), load.conversations())
        && asked > most
    {
        terminal::note(&format!(
            "warning: a turn waits for the one before, so --groups allows only {most} at a time\n"
        ));
    }
    if args.plot.as_ref().and_then(|path| path.extension()).is_some_and(|it| !it.eq_ignore_ascii_case("svg")) {
        terminal::note("warning: --plot writes SVG, whatever the file's name\n");
    }
}

async fn measure(
    args: &Args,
    load: &Workload<'_>,
    sender: &Sender,
) -> anyhow::Result<(Vec<Summary>, Option<search::Goodput>)> {
    let driver = Driver { sender, limits: args.limits, gives_up: false };
    let warm_up = driver.run("warming up", load.warm_up(), Pace::Concurrency(1), 0).await;
    if let Some(error) = warm_up.failures.keys().next() {
        anyhow::bail!("the warm-up failed: {}", explained(error));
    }
    if !args.goodput {
        let pace = args.pace.pace(load.is_trace());
        return Ok((vec![driver.run(&pace.to_string(), load.requests(0, 0), pace, load.seed).await], None));
    }
    let driver = Driver { gives_up: true, ..driver };
    let (mut search, mut runs) = (Search::new(args.pace.rate.unwrap_or(1.0), args.refinements), Vec::new());
    while let Some(rate) = search.next_rate() {
        let (pace, at_least) = (Pace::Rate(rate), (rate * args.min_duration.as_secs_f64()) as usize);
        let requests = load.requests(runs.len() as u64, at_least.min(MAX_COUNT));
        let run = driver.run(&pace.to_string(), requests, pace, load.seed).await;
        // A lower rate would not help a server that takes none of this load.
        if let Some(error) = run.failures.keys().next() {
            ensure!(run.completed > 0 || !runs.is_empty(), "all {} requests failed: {}", run.sent, explained(error));
        }
        search.record(run.passes(), run.sustained_per_second());
        runs.push(run);
    }
    Ok((runs, Some(search.goodput())))
}

fn explained(cause: &str) -> String {
    report::advice(cause).map_or_else(|| cause.to_owned(), |advice| format!("{cause}. {advice}"))
}

fn positive() -> clap::builder::RangedU64ValueParser<usize> {
    clap::builder::RangedU64ValueParser::new().range(1..=MAX_COUNT as u64)
}
