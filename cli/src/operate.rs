//! `baton drain` and `baton switch-role`.

use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use baton_server::{ClusterStatus, OperationResult, Role, WorkerStatus};
use reqwest::Url;
use serde_json::{Value, json};

use crate::client::{BlockingClient, Target, parse_url};
use crate::table::one_line;
use crate::terminal;

const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
struct Workers {
    #[command(flatten)]
    target: Target,
    /// One worker of the router at --url, as `baton status` shows it [default: all that are behind --url]
    #[arg(long, value_name = "URL", value_parser = parse_url)]
    worker: Option<Url>,
}

#[derive(clap::Args)]
pub struct DrainArgs {
    #[command(flatten)]
    workers: Workers,
    /// Have them take work again
    #[arg(long)]
    undo: bool,
    /// How long to wait. They go on draining after it
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = baton_daemon::parse_seconds)]
    timeout: Duration,
}

#[derive(clap::Args)]
pub struct SwitchArgs {
    /// The new role [default: the one that the worker does not have]
    #[arg(value_parser = ["prefill", "decode"])]
    role: Option<String>,
    #[command(flatten)]
    workers: Workers,
}

pub fn drain(args: &DrainArgs) -> anyhow::Result<()> {
    let (client, began) = (BlockingClient::new(&args.workers.target)?, Instant::now());
    let operated = args.workers.operate(&client, "drain", json!({"undo": args.undo}))?;
    let is_pending = |worker: &WorkerStatus| {
        let is_drained = worker.healthy && worker.draining && worker.requests + worker.rooms == 0;
        !is_drained && operated.iter().any(|it| it.url == worker.url)
    };
    while !args.undo
        && let Some(worker) = status(&client)?.into_iter().find(is_pending)
    {
        let (url, WorkerStatus { requests, rooms, .. }) = (one_line(&worker.url), &worker);
        if let Some(error) = &worker.error {
            bail!("{url} went down before it was drained: {}", one_line(error));
        }
        ensure!(worker.draining, "{url} serves again: it was restarted, or the drain was undone");
        ensure!(
            began.elapsed() < args.timeout,
            "{url} is still draining: it has {requests} requests and {rooms} hand-offs"
        );
        std::thread::sleep(POLL_INTERVAL);
    }
    report(&operated)
}

pub fn switch_role(args: &SwitchArgs) -> anyhow::Result<()> {
    let client = BlockingClient::new(&args.workers.target)?;
    let role = match &args.role {
        Some(role) => role.clone(),
        None => {
            let mut workers = status(&client)?;
            workers.retain(|worker| args.workers.url().is_none_or(|url| url == worker.url));
            let [worker] = &workers[..] else { bail!("give --worker one of the URLs that `baton status` lists") };
            if worker.role == Role::Prefill { Role::Decode } else { Role::Prefill }.to_string()
        }
    };
    report(&args.workers.operate(&client, "pd_role_switch", json!({"new_role": role}))?)
}

impl Workers {
    fn url(&self) -> Option<&str> {
        self.worker.as_ref().map(|url| url.as_str().trim_end_matches('/'))
    }

    fn operate(&self, client: &BlockingClient, route: &str, mut body: Value) -> anyhow::Result<Vec<OperationResult>> {
        body["worker"] = self.url().into();
        client.parse(&client.post_json(route, &body)?["workers"])
    }
}

fn status(client: &BlockingClient) -> anyhow::Result<Vec<WorkerStatus>> {
    Ok(client.parse::<ClusterStatus>(&client.get("status")?)?.workers)
}

fn report(workers: &[OperationResult]) -> anyhow::Result<()> {
    let line = |OperationResult { url, new_role, draining, .. }: &OperationResult| {
        let state = if *draining { "is drained".into() } else { format!("serves as a {new_role} worker") };
        format!("{} {state}.\n", one_line(url))
    };
    terminal::print(&workers.iter().map(line).collect::<String>())
}
