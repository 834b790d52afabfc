//! `baton top`: `/status` and `/metrics`, polled and shown as rates.

mod cell;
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
use crate::client::{self, AsyncClient, Target};
use crate::terminal;

/// The width of a report that is not shown on a terminal. Every column fits.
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
    let (http, runtime) = (AsyncClient::new(&args.target)?, client::runtime()?);
    let has_screen = io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
    let result = match has_screen && !args.once {
        true => runtime.block_on(watch(&http, args.interval)),
        false => runtime.block_on(report(&http, args.interval)),
    };
    // A name lookup in progress must not delay the exit.
    runtime.shutdown_background();
    result
}

async fn report(http: &AsyncClient, interval: Duration) -> anyhow::Result<()> {
    let mut history = History::default();
    history.add(Ok(poll(http).await?));
    tokio::time::sleep(interval).await;
    history.add(Ok(poll(http).await?));
    let width = screen::width().unwrap_or(PLAIN_WIDTH);
    let lines = view::report(&http.origin(), &history, width);
    terminal::print(&lines.iter().map(|line| line.to_string().trim_end().to_owned() + "\n").collect::<String>())
}

async fn watch(http: &AsyncClient, interval: Duration) -> anyhow::Result<()> {
    let mut screen = Screen::open()?;
    let (mut history, mut first_worker) = (History::default(), 0_usize);
    // A stream keeps its poll in progress while keys are handled.
    let mut samples = pin!(stream::unfold(Duration::ZERO, async |pause| {
        tokio::time::sleep(pause).await;
        Some((poll(http).await, interval))
    }));
    loop {
        screen.draw(|width, height| view::page(&http.origin(), &history, width, height, &mut first_worker))?;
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

async fn poll(http: &AsyncClient) -> anyhow::Result<Sample> {
    let at = Instant::now();
    let both = tokio::time::timeout(POLL_TIMEOUT, async { tokio::join!(http.get("status"), http.get("metrics")) });
    let (status, metrics) =
        both.await.map_err(|_| anyhow!("{} has not answered for {POLL_TIMEOUT:?}", http.origin()))?;
    let status = serde_json::from_slice(&status?).map_err(|_| http.not_baton())?;
    Ok(Sample { at, status, metrics: Metrics::parse(&String::from_utf8_lossy(&metrics?)) })
}
