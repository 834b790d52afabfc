//! Metrics under SGLang's names, for its dashboards and autoscalers.

use std::fmt::Write;

use super::requests::{ABORTED, is_finished};
use crate::WorkerStatus;

/// Baton's name for a metric, and SGLang's.
const ALIASES: &[(&str, &str)] = &[
    ("baton_prompt_tokens_total", "prompt_tokens_total"),
    ("baton_output_tokens_total", "generation_tokens_total"),
    ("baton_cached_tokens_total", "cached_tokens_total"),
    ("baton_time_to_first_token_seconds", "time_to_first_token_seconds"),
    ("baton_inter_token_seconds", "inter_token_latency_seconds"),
    ("baton_request_seconds", "e2e_request_latency_seconds"),
    ("baton_preemptions_total", "num_retracted_requests_total"),
    ("baton_handoffs_failed_total", "num_transfer_failed_reqs_total"),
    ("baton_storage_hit_tokens_total", "prefetched_tokens_total"),
    ("baton_host_hit_tokens_total", "load_back_tokens_total"),
    ("baton_host_written_tokens_total", "hicache_backup_tokens_total"),
];

/// The metrics under SGLang's names. `own` is the process's own metrics as text. A router has no `worker`.
pub(crate) fn render(own: &str, model: &str, worker: Option<&WorkerStatus>) -> String {
    let model = model.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let engine = worker.map_or("router".to_owned(), |worker| worker.role.to_string());
    let labels = format!("model_name=\"{model}\",engine_type=\"{engine}\"");
    let mut text: String = own.lines().filter_map(|line| alias(line, &labels)).collect();
    for (name, count) in [
        ("num_requests_total", ended(own, is_finished)),
        ("num_aborted_requests_total", ended(own, |outcome| ABORTED.contains(&outcome))),
    ] {
        let _ = writeln!(text, "# TYPE sglang:{name} counter\nsglang:{name}{{{labels}}} {count}");
    }
    for (name, value) in worker.map(gauges).unwrap_or_default() {
        let _ =
            writeln!(text, "# TYPE sglang:{name} gauge\nsglang:{name}{{{labels},tp_rank=\"0\",pp_rank=\"0\"}} {value}");
    }
    text
}

/// The requests whose outcome `counts`.
fn ended(own: &str, counts: fn(&str) -> bool) -> u64 {
    let samples =
        own.lines().filter_map(|line| line.strip_prefix("baton_requests_total{outcome=\"")?.split_once("\"} "));
    samples.filter(|(outcome, _)| counts(outcome)).filter_map(|(_, count)| count.parse::<u64>().ok()).sum()
}

fn alias(line: &str, labels: &str) -> Option<String> {
    let (comment, sample) = line.strip_prefix("# TYPE ").map_or(("", line), |rest| ("# TYPE ", rest));
    let (name, rest) = sample.split_at(sample.find([' ', '{'])?);
    let (theirs, suffix) = ALIASES.iter().find_map(|(ours, theirs)| {
        let suffix = name.strip_prefix(ours)?;
        matches!(suffix, "" | "_bucket" | "_sum" | "_count").then_some((theirs, suffix))
    })?;
    let rest = match rest.strip_prefix('{') {
        _ if !comment.is_empty() => rest.to_owned(),
        Some(own) => format!("{{{labels},{}", own.replacen("tier=", "cache_source=", 1)),
        None => format!("{{{labels}}}{rest}"),
    };
    Some(format!("{comment}sglang:{theirs}{suffix}{rest}\n"))
}

fn gauges(worker: &WorkerStatus) -> Vec<(&'static str, f64)> {
    let WorkerStatus { pages, host_pages, totals, .. } = worker;
    let tokens = |pages: usize| (pages * worker.page_tokens()) as f64;
    let rooms = match worker.role {
        crate::Role::Prefill => "num_prefill_inflight_queue_reqs",
        crate::Role::Decode => "num_decode_transfer_queue_reqs",
    };
    vec![
        ("num_running_reqs", worker.running as f64),
        ("num_queue_reqs", worker.waiting as f64),
        (rooms, worker.rooms as f64),
        ("token_usage", pages.usage()),
        ("num_used_tokens", tokens(pages.held)),
        ("max_total_num_tokens", tokens(pages.total)),
        ("kv_used_tokens", tokens(pages.held)),
        ("kv_available_tokens", tokens(pages.free)),
        ("kv_evictable_tokens", tokens(pages.cached)),
        ("hicache_host_used_tokens", tokens(host_pages.total - host_pages.free)),
        ("hicache_host_total_tokens", tokens(host_pages.total)),
        ("cache_hit_rate", totals.hit_rate()),
        ("gen_throughput", worker.tokens_per_second),
    ]
}
