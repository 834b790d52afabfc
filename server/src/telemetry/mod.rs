//! The process's Prometheus recorder.

mod requests;
pub(crate) mod sglang;

use std::sync::OnceLock;
use std::time::Duration;

use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};

use self::requests::INTER_TOKEN_SECONDS;
pub(crate) use self::requests::{count_ended, count_started, count_token};

const TIME_BUCKETS: &[f64] =
    &[0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 60.0, 120.0, 300.0];
const INTER_TOKEN_BUCKETS: &[f64] =
    &[0.002, 0.004, 0.006, 0.008, 0.01, 0.015, 0.02, 0.03, 0.04, 0.06, 0.08, 0.1, 0.15, 0.2, 0.4, 0.8, 1.6, 4.0, 10.0];
const COUNT_BUCKETS: &[f64] =
    &[1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, 512.0, 1024.0, 4096.0, 16384.0, 65536.0];
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

static RECORDER: OnceLock<PrometheusHandle> = OnceLock::new();

/// Makes `/metrics` show what the process emits through the `metrics` crate. Call it before making any metric handle;
/// later calls do nothing. A histogram whose name ends in `_seconds` gets buckets for times, any other for counts.
pub fn install_metrics() {
    RECORDER.get_or_init(|| {
        let recorder = PrometheusBuilder::new()
            .set_buckets(COUNT_BUCKETS)
            .and_then(|builder| builder.set_buckets_for_metric(Matcher::Suffix("_seconds".into()), TIME_BUCKETS))
            .and_then(|builder| {
                builder.set_buckets_for_metric(Matcher::Full(INTER_TOKEN_SECONDS.into()), INTER_TOKEN_BUCKETS)
            })
            .expect("the lists of buckets are not empty")
            .build_recorder();
        let handle = recorder.handle();
        if metrics::set_global_recorder(recorder).is_err() {
            tracing::warn!("another metrics recorder is installed, so /metrics will be empty");
        }
        handle
    });
}

pub(crate) fn render() -> String {
    RECORDER.get().map(PrometheusHandle::render).unwrap_or_default()
}

/// The recorder keeps every sample of a histogram until it is folded into buckets, which must not wait for a scrape.
pub(crate) async fn run_upkeep() -> ! {
    loop {
        tokio::time::sleep(UPKEEP_INTERVAL).await;
        if let Some(recorder) = RECORDER.get() {
            recorder.run_upkeep();
        }
    }
}
