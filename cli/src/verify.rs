//! `baton verify`.

use anyhow::ensure;
use baton_server::{VerifyReport, WorkerVerifyReport};

use crate::client::{BlockingClient, Target};
use crate::table::{columns, one_line};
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
    let client = BlockingClient::new(&args.target)?;
    let json =
        client.post_without_timeout("verify", &[("storage", if args.skip_storage { "false" } else { "true" })])?;
    let report: VerifyReport = client.parse(&json)?;
    let printed = terminal::print(&if args.json { format!("{json:#}\n") } else { table(&report) });
    // Damage decides the exit status, even if nobody reads the table.
    ensure!(report.sound, failure_message(&report));
    printed
}

fn failure_message(report: &VerifyReport) -> &'static str {
    if report.workers.iter().flat_map(|worker| &worker.faults).all(|fault| fault.contains("not checked: ")) {
        "not all of the cache could be checked"
    } else {
        "the cache is not sound; whatever was found damaged has been dropped"
    }
}

fn table(report: &VerifyReport) -> String {
    let row = |worker: &WorkerVerifyReport| {
        [
            worker.role.to_string(),
            one_line(&worker.url),
            worker.device_pages.to_string(),
            worker.host_pages.to_string(),
            worker.storage_objects.map_or("-".into(), |objects| objects.to_string()),
            worker.faults.len().to_string(),
        ]
    };
    let mut text = columns(HEADINGS, report.workers.iter().map(row), 2..6);
    for worker in &report.workers {
        let count = worker.storage_passed_over;
        let passed_over = (count > 0).then(|| format!("L3 objects passed over, as too new or too large: {count}"));
        for remark in worker.faults.iter().chain(&passed_over) {
            text += &format!("{} {}: {}\n", worker.role, one_line(&worker.url), one_line(remark));
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_is_said_to_be_dropped_only_if_some_was_found() {
        let said = |faults: [&str; 2]| {
            let workers =
                faults.map(|fault| WorkerVerifyReport { faults: vec![fault.into()], ..WorkerVerifyReport::default() });
            failure_message(&VerifyReport::from(workers.to_vec()))
        };
        assert!(!said(["not checked: it timed out", "L3 was not checked: it is down"]).contains("dropped"));
        assert!(said(["not checked: it timed out", "damaged objects removed from L3: 1"]).contains("dropped"));
    }
}
