//! Shows a download on stderr: a bar on a terminal, and an occasional line in a log.

use std::fmt::Arguments;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar, ProgressDrawTarget, ProgressStyle};

/// Smaller files download too quickly to be worth a progress report.
const MIN_SHOWN_BYTES: u64 = 1 << 20;
const LINE_INTERVAL: Duration = Duration::from_secs(5);

/// Unlike `eprintln!`, survives a closed stderr.
pub(super) fn print_line(line: Arguments) {
    let _ = writeln!(io::stderr(), "{line}");
}

pub(super) enum Progress {
    Silent,
    Bar(ProgressBar),
    Lines { file: String, size: u64, last: Instant },
}

impl Progress {
    pub(super) fn new(repo: &str, file: &str, size: Option<u64>) -> Progress {
        let Some(size) = size.filter(|&size| size >= MIN_SHOWN_BYTES) else { return Progress::Silent };
        print_line(format_args!("Downloading {file} of {repo} ({})", HumanBytes(size)));
        if ProgressDrawTarget::stderr().is_hidden() {
            return Progress::Lines { file: file.to_owned(), size, last: Instant::now() };
        }
        let style = ProgressStyle::with_template("{wide_bar} {percent:>3}% {bytes_per_sec:>13} {eta:>4} left");
        Progress::Bar(ProgressBar::new(size).with_style(style.expect("the template is valid")))
    }

    /// Bytes that were here already do not count towards the rate.
    pub(super) fn start_at(&self, bytes: u64) {
        if let Progress::Bar(bar) = self {
            bar.set_position(bytes);
            bar.reset_eta();
        }
    }

    pub(super) fn advance_to(&mut self, bytes: u64) {
        match self {
            Progress::Bar(bar) => bar.set_position(bytes),
            Progress::Lines { file, size, last } if last.elapsed() >= LINE_INTERVAL => {
                *last = Instant::now();
                print_line(format_args!("{file}: {} of {}", HumanBytes(bytes), HumanBytes(*size)));
            }
            Progress::Lines { .. } | Progress::Silent => {}
        }
    }

    pub(super) fn finish(self) {
        match self {
            Progress::Bar(bar) => bar.finish(),
            Progress::Lines { file, .. } => print_line(format_args!("{file}: done")),
            Progress::Silent => {}
        }
    }
}
