//! What a serving process does once: logging and panics.

use std::io::IsTerminal;

use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

/// The name of the threads that run HTTP handlers.
pub(crate) const HTTP_THREAD: &str = "http";

/// The time, then whose line it is: the processes of a local cluster share one terminal.
struct Prefix(String);

impl FormatTime for Prefix {
    fn format_time(&self, writer: &mut Writer<'_>) -> std::fmt::Result {
        SystemTime.format_time(writer)?;
        write!(writer, " {}", self.0)
    }
}

/// Logs to standard error as `name`. `level` applies to Baton's own messages, unless `RUST_LOG` is set.
pub fn init_logging(name: &str, level: &str) {
    let level = level.to_lowercase().replace("warning", "warn");
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(format!("error,baton={level}")));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_timer(Prefix(name.to_owned()))
        .with_target(false)
        .log_internal_errors(false)
        .init();
}

/// A broken invariant ends the worker, so that nothing serves from state that a thread abandoned. A panic in an HTTP
/// handler touches no such state, and costs only its own request.
pub(crate) fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        if std::thread::current().name() != Some(HTTP_THREAD) {
            std::process::abort();
        }
    }));
}

/// Ends the process when its standard input closes.
pub(crate) fn exit_with_stdin() {
    std::thread::spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        std::process::exit(0);
    });
}
