//! The rates, as a table or as JSON.

use baton_transfer::protocol::TransportKind;
use serde_json::{Value, json};

use super::memcpy::MemcpyRates;
use crate::bench::EMULATOR;
use crate::table::columns;

const HEADINGS: [&str; 6] = ["TRANSPORT", "RUN KiB", "ROUND MiB", "MEDIAN GB/s", "SLOWEST", "FASTEST"];

/// One transport, with one size of run.
pub struct Row {
    pub transport: TransportKind,
    pub run_bytes: usize,
    /// The bytes in a round.
    pub bytes: usize,
    /// The time of each round, the shortest first.
    pub seconds: Vec<f64>,
}

pub struct GpuLimits {
    pub device: String,
    /// The bytes read and written by the driver's own copy.
    pub copy_bytes_per_second: f64,
    /// The bytes read by a check of pages in place.
    pub check_bytes_per_second: f64,
}

impl Row {
    /// The median, slowest and fastest, in GB/s.
    fn rates(&self) -> [f64; 3] {
        [self.seconds.len() / 2, self.seconds.len() - 1, 0].map(|at| self.bytes as f64 / self.seconds[at] / 1e9)
    }

    /// A hand-off reads and writes each byte, as a copy does.
    fn share_of(&self, limits: &GpuLimits) -> f64 {
        2e9 * self.rates()[0] / limits.copy_bytes_per_second
    }

    fn json(&self) -> Value {
        let [median, slowest, fastest] = self.rates();
        json!({
            "transport": self.transport.name(), "gigabytes_per_second": median, "slowest": slowest, "fastest": fastest,
            "run_bytes": self.run_bytes, "bytes": self.bytes, "rounds": self.seconds.len(),
        })
    }

    fn cells(&self) -> [String; 6] {
        let [median, slowest, fastest] = self.rates().map(|rate| format!("{rate:.3}"));
        let (kib, mib) = ((self.run_bytes + 512) >> 10, (self.bytes + (1 << 19)) >> 20);
        [self.transport.to_string(), kib.to_string(), mib.to_string(), median, slowest, fastest]
    }
}

/// The report for pages in host memory.
pub fn of_host(row: &Row, memcpy: Option<MemcpyRates>, as_json: bool) -> String {
    let (mut json, mut table) = (row.json(), columns(HEADINGS, std::iter::once(row.cells()), 1..6));
    if let Some(MemcpyRates { on_one_thread, threads, on_all_threads }) = memcpy {
        let [one, all] = [on_one_thread, on_all_threads].map(|rate| rate / 1e9);
        json["memcpy"] = json!({"one_thread": one, "threads": threads, "all_threads": all});
        table += &format!("\nmemcpy moves {one:.1} GB/s on one thread, and {all:.1} GB/s on {threads}.\n");
    }
    if as_json { format!("{json:#}\n") } else { table }
}

pub fn of_gpu(rows: &[Row], limits: &GpuLimits, as_json: bool) -> String {
    let (copy, check) = (limits.copy_bytes_per_second / 1e9, limits.check_bytes_per_second / 1e9);
    let warning = limits.device.contains(EMULATOR).then_some("This GPU is an emulator, so these rates mean nothing.");
    if as_json {
        let handoff = |row: &Row| {
            let mut json = row.json();
            json["share_of_copy"] = row.share_of(limits).into();
            json
        };
        let report = json!({
            "device": limits.device, "warning": warning, "copy_gigabytes_per_second": copy,
            "check_gigabytes_per_second": check, "handoffs": Vec::from_iter(rows.iter().map(handoff)),
        });
        return format!("{report:#}\n");
    }
    let ([a, b, c, d, e, f], share) = (HEADINGS, |row: &Row| format!("{:.1}%", 100.0 * row.share_of(limits)));
    let cells = rows.iter().map(|row| {
        let [a, b, c, d, e, f] = row.cells();
        [a, b, c, d, e, f, share(row)]
    });
    format!(
        "{}\nIts own copy reads and writes {copy:.1} GB/s. A check of pages in place reads {check:.1} GB/s.\n\n{}{}",
        limits.device,
        columns([a, b, c, d, e, f, "OF COPY"], cells, 1..7),
        warning.map_or(String::new(), |warning| format!("\n{warning}\n")),
    )
}
