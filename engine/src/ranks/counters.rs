//! Forwards a follower's metric counters to the leader, which serves the worker's `/metrics`.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Label, Metadata, Recorder, SharedString, Unit};
use serde::{Deserialize, Serialize};

/// A counter's name and labels.
type Name = (String, Vec<(String, String)>);

/// How much a counter has grown.
#[derive(Serialize, Deserialize)]
pub(super) struct CounterDelta(Name, u64);

impl CounterDelta {
    /// Adds the growth to the same counter in this process.
    pub fn add(self) {
        let Self((name, labels), growth) = self;
        if name == crate::telemetry::READ_BYTES {
            return crate::telemetry::count_read(growth as usize);
        }
        let labels: Vec<Label> = labels.into_iter().map(|(key, value)| Label::new(key, value)).collect();
        metrics::counter!(name, labels).increment(growth);
    }
}

/// A follower's metrics recorder. It keeps only counters: the leader has the same descriptions, and times its own
/// steps.
#[derive(Clone, Default)]
pub(super) struct CounterRecorder(Arc<Mutex<BTreeMap<Name, Arc<AtomicU64>>>>);

impl CounterRecorder {
    pub fn install() -> Self {
        let recorder = Self::default();
        if metrics::set_global_recorder(recorder.clone()).is_err() {
            tracing::warn!("another metrics recorder is installed, so this rank's counts will not reach /metrics");
        }
        recorder
    }

    /// What has been counted since the last call.
    pub fn take(&self) -> Vec<CounterDelta> {
        let counters = self.0.lock().unwrap();
        let growths = counters.iter().map(|(name, value)| (name, value.swap(0, Ordering::Relaxed)));
        growths.filter(|&(_, growth)| growth > 0).map(|(name, growth)| CounterDelta(name.clone(), growth)).collect()
    }
}

impl Recorder for CounterRecorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        let labels = key.labels().map(|label| (label.key().to_owned(), label.value().to_owned())).collect();
        let value: Arc<AtomicU64> = self.0.lock().unwrap().entry((key.name().to_owned(), labels)).or_default().clone();
        Counter::from_arc(value)
    }

    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::noop()
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}
