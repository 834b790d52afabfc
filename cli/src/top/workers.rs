//! The table of workers, which gains columns and longer gauges as the screen widens.

use baton_server::{PageCounts, WorkerStatus, WorkerTotals};
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};

use super::cell::fit;
use super::history::Activity;
use crate::status::state;
use crate::units::{count, or_dash, percent};

const ROLE_WIDTH: usize = "prefill ".len();
const STATE_WIDTH: usize = " mismatch".len();
const MIN_ADDRESS_WIDTH: usize = "127.0.0.1:30000".len();
const MIN_BAR_WIDTH: usize = 4;
const MAX_BAR_WIDTH: usize = 24;
/// What a gauge has beside its bar.
const GAUGE_WIDTH: usize = " 100%".len() + 1;

struct Column {
    /// The heading, padded to the column's width.
    heading: &'static str,
    /// The narrowest screen that shows this column.
    from_width: usize,
    cell: fn(&WorkerStatus, &Activity) -> String,
}

const COLUMNS: [Column; 9] = [
    Column { heading: " RUN", from_width: 0, cell: |worker, _| worker.running.to_string() },
    Column { heading: " WAIT", from_width: 0, cell: |worker, _| worker.waiting.to_string() },
    Column { heading: " WAIT TOK", from_width: 110, cell: |worker, _| count(worker.waiting_tokens as f64) },
    Column { heading: " HAND-OFFS", from_width: 120, cell: |worker, _| worker.rooms.to_string() },
    Column {
        heading: " TOK/S",
        from_width: 0,
        cell: |worker, recent| rate(worker, recent, |it| it.computed_tokens as f64),
    },
    Column {
        heading: " OUT/S",
        from_width: 96,
        cell: |worker, recent| rate(worker, recent, |it| it.output_tokens as f64),
    },
    Column { heading: " HITS", from_width: 0, cell: hits },
    Column {
        heading: "  MB/S",
        from_width: 78,
        cell: |worker, recent| rate(worker, recent, |it| it.transferred_bytes as f64 / 1e6),
    },
    Column { heading: "     PID", from_width: 132, cell: |worker, _| worker.pid.unwrap_or_default().to_string() },
];

fn rate(worker: &WorkerStatus, recent: &Activity, of: fn(&WorkerTotals) -> f64) -> String {
    or_dash(recent.workers.get(&worker.url).and_then(|totals| recent.rate(of(totals))), count)
}

fn hits(worker: &WorkerStatus, recent: &Activity) -> String {
    let totals = recent.workers.get(&worker.url).filter(|&totals| *totals != WorkerTotals::default());
    or_dash(totals.map(WorkerTotals::hit_rate), percent)
}

/// The headings, and a line for each worker. Those with a problem come first, where no scrolling hides them.
pub fn table(workers: &[WorkerStatus], recent: &Activity, width: usize) -> Vec<Line<'static>> {
    let columns = || COLUMNS.iter().filter(|column| column.from_width <= width);
    let numbers: usize = columns().map(|column| column.heading.len()).sum();
    let flexible = width.saturating_sub(ROLE_WIDTH + STATE_WIDTH + numbers + 2 * GAUGE_WIDTH);
    let longest = workers.iter().map(|worker| address(worker).len()).max().unwrap_or(0);
    let address_width = longest.min(flexible.saturating_sub(2 * MIN_BAR_WIDTH)).max(MIN_ADDRESS_WIDTH);
    let bar_width = (flexible.saturating_sub(address_width) / 2).min(MAX_BAR_WIDTH);

    let mut headings = fit("ROLE", ROLE_WIDTH) + &fit("ADDRESS", address_width) + &fit(" STATE", STATE_WIDTH);
    headings.extend(columns().map(|column| column.heading));
    headings.extend(["L1", "L2"].map(|tier| fit(&format!("   {tier}"), GAUGE_WIDTH + bar_width)));
    let row = |worker: &WorkerStatus| {
        let color = match state(worker) {
            "healthy" => Color::Green,
            "draining" | "drained" | "paused" | "released" => Color::Yellow,
            _ => Color::Red,
        };
        let mut line = Line::from(vec![
            format!("{:ROLE_WIDTH$}", worker.role).into(),
            fit_address(address(worker), address_width).into(),
            fit(&format!(" {}", state(worker)), STATE_WIDTH).fg(color),
        ]);
        if let Some(problem) = problem(worker) {
            line.push_span(fit(&format!(" {problem}"), width.saturating_sub(line.width())).red());
        } else {
            let cell = |column: &Column| format!(" {:>1$}", (column.cell)(worker, recent), column.heading.len() - 1);
            line.extend(columns().map(cell).map(Span::raw));
            line.extend([worker.pages, worker.host_pages].into_iter().flat_map(|pages| gauge(pages, bar_width)));
        }
        line
    };
    let mut workers: Vec<_> = workers.iter().collect();
    workers.sort_by_key(|worker| problem(worker).is_none());
    [fit(&headings, width).reversed().into()].into_iter().chain(workers.into_iter().map(row)).collect()
}

fn problem(worker: &WorkerStatus) -> Option<&str> {
    worker.error.as_deref().or(worker.mismatch.as_deref()).or(worker.pid.is_none().then_some("it has not answered"))
}

fn address(worker: &WorkerStatus) -> &str {
    worker.url.trim_start_matches("http://")
}

/// Addresses of one cluster begin alike, so a long one keeps its end.
fn fit_address(address: &str, width: usize) -> String {
    match address.chars().count().saturating_sub(width) {
        0 => fit(address, width),
        excess => fit(&['…'].into_iter().chain(address.chars().skip(excess + 1)).collect::<String>(), width),
    }
}

/// The share that is not free, and a bar of held, cached and free pages.
fn gauge(pages: PageCounts, bar_width: usize) -> Vec<Span<'static>> {
    if pages.total == 0 {
        return vec![fit("    -", GAUGE_WIDTH + bar_width).dim()];
    }
    let share = |count: usize| count.min(pages.total) as f64 / pages.total as f64;
    let used = share(pages.held.saturating_add(pages.cached));
    let [held, filled] = [share(pages.held), used].map(|share| (share * bar_width as f64).round() as usize);
    vec![
        format!(" {:>4} ", percent(used)).into(),
        "█".repeat(held).cyan(),
        "▒".repeat(filled - held).cyan(),
        "·".repeat(bar_width - filled).dim(),
    ]
}
