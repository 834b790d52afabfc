//! `baton verify`.

use anyhow::ensure;
use baton_server::{ClusterVerdict, WorkerVerdict};

use crate::client::{Client, Target};
use crate::status::{columns, one_line};
use crate::terminal;

const HEADINGS: [&str; 6] = ["ROLE", "URL", "L1 PAGES", "L2 PAGES", "L3 OBJECTS", "FAULTS"];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Leave L3 out, since checking it reads the whole store
    #[arg(long)]
    skip_storage: bool,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let client = Client::new(&args.target)?;
    let json = client.wait_for("verify", &[("storage", if args.skip_storage { "false" } else { "true" })])?;
    let verdict: ClusterVerdict = serde_json::from_value(json.clone()).map_err(|_| client.stranger())?;
    let printed = terminal::print(&if args.json { format!("{json:#}\n") } else { table(&verdict) });
    // Damage decides the exit status, even if nobody reads the table.
    ensure!(verdict.sound, "the cache is not sound; whatever was found damaged has been dropped");
    printed
}

fn table(verdict: &ClusterVerdict) -> String {
    let row = |worker: &WorkerVerdict| {
        [
            worker.role.to_string(),
            one_line(&worker.url),
            worker.device_pages.to_string(),
            worker.host_pages.to_string(),
            worker.storage_objects.map_or("-".into(), |objects| objects.to_string()),
            worker.faults.len().to_string(),
        ]
    };
    let mut text = columns(HEADINGS, verdict.workers.iter().map(row), 2..6);
    for worker in &verdict.workers {
        for fault in &worker.faults {
            text += &format!("{} {}: {}\n", worker.role, one_line(&worker.url), one_line(fault));
        }
    }
    text
}
