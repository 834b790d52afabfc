//! How a worker process ends by itself: on a panic, on an error, or with its parent.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::Write;

use baton_budget::stderr::{self, Stderr};

/// The name of the threads that run HTTP handlers.
pub(crate) const HTTP_THREAD: &str = "http";

/// A broken invariant ends the worker, so that nothing serves from state that a thread abandoned. A panic in an HTTP
/// handler touches no such state, and costs only its own request.
pub(crate) fn exit_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        let (thread, trace) = (std::thread::current(), Backtrace::capture());
        let trace = if trace.status() == BacktraceStatus::Captured { trace.to_string() } else { String::new() };
        let report = format!("thread '{}' {panic}\n{trace}", thread.name().unwrap_or_default());
        if thread.name() != Some(HTTP_THREAD) {
            write_last_log(&report);
            std::process::abort();
        }
        let _ = Stderr.write(report.as_bytes());
    }));
}

/// Writes `lines` after the rest of the log, and waits a moment for them. It returns even if nobody reads the log.
pub(crate) fn write_last_log(lines: &str) {
    let _ = Stderr.write(lines.as_bytes());
    stderr::drain();
}

/// Ends the process when its standard input closes.
pub(crate) fn exit_with_stdin() {
    std::thread::spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        std::process::exit(0);
    });
}
