//! `baton top`: `/status` and `/metrics`, polled and shown as rates.

mod history;
mod metrics;
mod screen;
mod view;
mod workers;

use std::io::{self, IsTerminal};
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use futures_util::{StreamExt, stream};

use self::history::{History, Sample};
use self::metrics::Metrics;
use self::screen::{Input, Screen};
use crate::client::{self, Link, Target};
use crate::terminal;

/// Of a report that is not shown on a terminal. Every column fits.
const PLAIN_WIDTH: usize = 132;
/// How long the figures of one poll may stand while the next has no answer.
const POLL_TIMEOUT: Duration = Duration::from_secs(8);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// The time between updates
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = baton_daemon::parse_seconds)]
    interval: Duration,
    /// Watch for one interval, print that as plain text and exit, as it does when stdout is not a terminal
    #[arg(long)]
    once: bool,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let (link, runtime) = (Link::new(&args.target)?, client::runtime()?);
    let has_screen = io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
    let result = match has_screen && !args.once {
        true => runtime.block_on(watch(&link, args.interval)),
        false => runtime.block_on(report(&link, args.interval)),
    };
    // A name lookup in progress must not delay the exit.
    runtime.shutdown_background();
    result
}

async fn report(link: &Link, interval: Duration) -> anyhow::Result<()> {
    let mut history = History::default();
    history.add(Ok(poll(link).await?));
    tokio::time::sleep(interval).await;
    history.add(Ok(poll(link).await?));
    let width = screen::width().unwrap_or(PLAIN_WIDTH);
    let lines = view::report(&link.origin(), &history, width);
    terminal::print(&lines.iter().map(|line| line.to_string().trim_end().to_owned() + "\n").collect::<String>())
}

async fn watch(link: &Link, interval: Duration) -> anyhow::Result<()> {
    let mut screen = Screen::open()?;
    let (mut history, mut first_worker) = (History::default(), 0_usize);
    // A stream keeps its poll in progress while keys are handled.
    let mut samples = pin!(stream::unfold(Duration::ZERO, async |pause| {
        tokio::time::sleep(pause).await;
        Some((poll(link).await, interval))
    }));
    loop {
        screen.draw(|width, height| view::page(&link.origin(), &history, width, height, &mut first_worker))?;
        tokio::select! {
            Some(sample) = samples.next() => history.add(sample),
            input = screen.input() => match input {
                Input::Scroll(rows) => first_worker = first_worker.saturating_add_signed(rows),
                Input::Resize => {}
                Input::Quit => return Ok(()),
            },
        }
    }
}

async fn poll(link: &Link) -> anyhow::Result<Sample> {
    let at = Instant::now();
    let both = tokio::time::timeout(POLL_TIMEOUT, async { tokio::join!(link.get("status"), link.get("metrics")) });
    let (status, metrics) =
        both.await.map_err(|_| anyhow!("{} has not answered for {POLL_TIMEOUT:?}", link.origin()))?;
    let status = serde_json::from_slice(&status?).map_err(|_| link.stranger())?;
    Ok(Sample { at, status, metrics: Metrics::parse(&String::from_utf8_lossy(&metrics?)) })
}
