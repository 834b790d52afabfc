//! The tier's metrics.

use metrics::Counter;

pub(crate) struct Counters {
    pub read: Counter,
    pub written: Counter,
    pub dropped: Counter,
    pub damaged: Counter,
    pub evicted: Counter,
    pub errors: Counter,
}

impl Counters {
    pub fn register() -> Self {
        let counter = |name: &'static str, help: &'static str| {
            metrics::describe_counter!(name, help);
            metrics::counter!(name)
        };
        Self {
            read: counter("baton_storage_pages_read_total", "Pages restored from storage"),
            written: counter("baton_storage_pages_written_total", "Pages written to storage"),
            dropped: counter("baton_storage_pages_dropped_total", "Pages given up because storage could not take them"),
            damaged: counter("baton_storage_pages_damaged_total", "Stored pages that failed a check"),
            evicted: counter("baton_storage_pages_evicted_total", "Pages removed to keep the folder within its cap"),
            errors: counter("baton_storage_errors_total", "Storage operations that failed or timed out"),
        }
    }
}
