//! Where a serving process runs, and how it ends by itself.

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
            say_last(&report);
            std::process::abort();
        }
        let _ = Stderr.write(report.as_bytes());
    }));
}

/// After the rest of the log. The process can end even if nobody reads it.
pub(crate) fn say_last(lines: &str) {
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

/// This machine's name.
pub(crate) fn host_name() -> Option<String> {
    Some(std::fs::read_to_string("/proc/sys/kernel/hostname").ok()?.trim().to_owned())
}
