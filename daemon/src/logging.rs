//! How a serving process logs.

use std::fmt;
use std::io::IsTerminal;

use baton_budget::stderr::{self, Stderr};
use baton_request::REQUEST_LOG;
use tracing::{Event, Subscriber};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::{self, Format, Json, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// What is logged, and in which form.
#[derive(Clone, Debug, clap::Args)]
pub struct LogFlags {
    /// The least severe messages to log; RUST_LOG overrides it
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    #[arg(value_parser = ["error", "warn", "warning", "info", "debug", "trace"])]
    log_level: String,
    /// json writes one object a line
    #[arg(long, value_name = "FORMAT", default_value = "text", value_parser = ["text", "json"])]
    log_format: String,
    /// Log each request, by its id and never with its text
    #[arg(long, alias = "enable-log-requests")]
    log_requests: bool,
}

impl LogFlags {
    /// Installs a logger that writes to standard error and never blocks. Each line has `name`, because the processes of
    /// a local cluster share one terminal.
    pub fn install(&self, name: &str) {
        extern "C" fn drain() {
            stderr::drain();
        }
        // SAFETY: it takes a function that lives as long as the program.
        unsafe { libc::atexit(drain) };
        let level = self.log_level.to_lowercase().replace("warning", "warn");
        let mut filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| format!("error,baton={level}").into());
        if self.log_requests {
            filter = filter.add_directive(format!("{REQUEST_LOG}=debug").parse().expect("it is a directive"));
        }
        let logger = tracing_subscriber::fmt().with_env_filter(filter).with_writer(|| Stderr);
        let (logger, name) = (logger.log_internal_errors(false), name.to_owned());
        if self.log_format == "json" {
            logger
                .event_format(JsonWithProcess(name, format::format().json().flatten_event(true).with_target(false)))
                .init();
        } else {
            logger
                .with_ansi(std::io::stderr().is_terminal())
                .with_timer(TimeAndProcess(name))
                .with_target(false)
                .init();
        }
    }
}

/// The prefix of a text line: the time, then the process's name.
struct TimeAndProcess(String);

impl FormatTime for TimeAndProcess {
    fn format_time(&self, writer: &mut Writer<'_>) -> fmt::Result {
        SystemTime.format_time(writer)?;
        write!(writer, " {}", self.0)
    }
}

/// A JSON line whose first field is the process's name.
struct JsonWithProcess(String, Format<Json>);

impl<S, N> FormatEvent<S, N> for JsonWithProcess
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut writer: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let mut object = String::new();
        self.1.format_event(context, Writer::new(&mut object), event)?;
        write!(writer, "{{\"process\":\"{}\",{}", self.0, object.trim_start_matches('{'))
    }
}
