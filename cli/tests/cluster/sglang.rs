//! SGLang's launch flags, load routes and metric names, on real processes. `ci/sglang-tools` runs its real tools.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::harness::{Api, Process, eventually, fixture, prompt, sampled, with};
use crate::transfer_rig::{PROMPT_TOKENS, by, request, transferred};

async fn get(server: &Api, route: &str) -> Value {
    serde_json::from_str(&server.get(route).await.1).unwrap()
}

/// Each `sglang:` sample, by its name and labels. It fails on what Prometheus would refuse.
struct Scrape(BTreeMap<String, f64>);

impl Scrape {
    async fn of(server: &Api) -> Self {
        let (text, mut families, mut samples) = (server.get("/metrics").await.1, BTreeSet::new(), BTreeMap::new());
        for line in text.lines() {
            if let Some(declared) = line.strip_prefix("# TYPE sglang:") {
                assert!(families.insert(declared.split(' ').next().unwrap()), "{line} comes twice");
            } else if let Some(sample) = line.strip_prefix("sglang:") {
                let (series, value) = sample.rsplit_once(' ').unwrap();
                let (name, labels) = series.strip_suffix('}').unwrap().split_once('{').unwrap();
                let is_of =
                    |family: &&str| matches!(name.strip_prefix(family), Some("" | "_bucket" | "_sum" | "_count"));
                assert!(families.iter().any(is_of), "{line} has no type");
                assert!(labels.starts_with(r#"model_name="a \"tiny\" one",engine_type=""#), "{line}");
                assert!(samples.insert(series.to_owned(), value.parse().unwrap()).is_none(), "{line} comes twice");
            }
        }
        Self(samples)
    }

    /// The value of the one sample of `name` whose labels hold `label`.
    fn value(&self, name: &str, label: &str) -> f64 {
        let found =
            self.0.iter().filter(|(series, _)| series.starts_with(&format!("{name}{{")) && series.contains(label));
        let [(_, value)] = found.collect::<Vec<_>>()[..] else { panic!("no one {name} {label} in {:#?}", self.0) };
        *value
    }
}

#[tokio::test]
async fn a_launch_script_works_and_each_flag_without_effect_is_warned_of_by_name() {
    let silent = "--tp 1 --dp-size 1 --dtype auto --kv-cache-dtype auto --load-format auto --mem-fraction-static 0.8 \
        --enable-cache-report --enable-mixed-chunk --disable-cuda-graph --disable-piecewise-cuda-graph \
        --enable-deterministic-inference --sampling-defaults openai --log-level warning --chunked-prefill-size -1 \
        --page-size 32 --max-total-tokens 4096 --max-running-requests 8 --context-length 1024 --watchdog-timeout 600";
    let idle = "--trust-remote-code --attention-backend fa3 --cuda-graph-bs 1 2 4 --random-seed -1 --stream-interval 4 \
        --disaggregation-transfer-backend mooncake --max-prefill-tokens 16384";
    let expected: BTreeSet<_> = idle.split(' ').filter(|word| word.starts_with("--")).collect();
    let flags = format!("{silent} {idle} --speculative-algorithm EAGLE");
    for command in ["prefill --disaggregation-mode prefill", "decode --disaggregation-mode null", "up"] {
        let server = Process::serving(command, &fixture("tiny-llama3"), &flags).await;
        server.generate(&request(1)).await;
        let worker = Api::new(server.workers().await[0]["url"].as_str().unwrap().into());
        let info = get(&worker, "/server_info").await;
        let facts = ["page_size", "max_total_tokens", "max_running_requests", "context_length", "tp_size"];
        assert_eq!(json!(facts.map(|name| &info[name])), json!([32, 4096, 8, 1024, 1]));
        Process::signal(server.pid(), libc::SIGTERM);
        let log = server.whole_log().await;
        let warned = log.lines().filter_map(|line| line.split_once(" has no effect: ")?.0.rsplit(' ').next());
        assert_eq!(warned.collect::<BTreeSet<_>>(), expected, "{log}");
        assert!(log.contains("drafts come from NGRAM alone"), "{log}");
    }
}

#[tokio::test]
async fn server_info_gives_the_devices_limit_on_running_requests_when_no_flag_sets_one() {
    let worker = Process::worker("decode", "").await;
    assert_eq!(get(&worker, "/server_info").await["max_running_requests"], 64);
}

#[test]
fn flags_that_would_mislead_are_all_refused_at_once_by_name() {
    let flags = "--torchao-config int8wo --dp-size 2 --is-embedding --disable-radix-cache \
        --hicache-storage-backend mooncake --allow-auto-truncate";
    let refusal = |arguments: &str| Process::refusal(&format!("{arguments} --port 0"), &fixture("tiny-llama3"));
    for arguments in [format!("prefill {flags}"), format!("up {flags}"), format!("up --decode-args='{flags}'")] {
        let said = refusal(&arguments);
        for flag in flags.split(' ').filter(|word| word.starts_with("--")) {
            assert!(said.contains(&format!("{flag} is not supported: ")), "{said}");
        }
    }
    assert!(refusal("decode --disaggregation-mode prefill").contains("run `baton prefill`"));
    assert!(refusal("decode --enable-two-batch-overlap").contains("--enable-two-batch-overlap"));
}

#[tokio::test]
async fn prefill_answers_its_copy_of_a_request_at_once_and_computes_only_for_decodes_claim() {
    let (prefill, decode) = tokio::join!(Process::worker("prefill", ""), Process::worker("decode", ""));
    let body = by(&prefill, with(request(1), json!({"stream": true, "logprob_start_len": 0}))).await;
    assert_eq!(prefill.generate(&body).await["meta_info"]["input_token_logprobs"], json!([]));
    assert_eq!(prefill.metric("prefill", "baton_steps_total").await, 0);
    let last = decode.stream("/generate", &body).await.pop().unwrap();
    assert_eq!(transferred(&last), PROMPT_TOKENS - 1);
    assert_eq!(last["meta_info"]["input_token_logprobs"].as_array().unwrap().len() as u64, PROMPT_TOKENS);
    let without_a_room = with(request(1), json!({"bootstrap_room": null}));
    assert_eq!(prefill.generate(&without_a_room).await["output_ids"], last["output_ids"]);
}

#[tokio::test]
async fn sglangs_metrics_and_load_routes_follow_the_work() {
    let flags =
        r#"--enable-metrics --served-model-name 'a "tiny" one' --max-running-requests 1 --max-total-tokens 4096"#;
    let cluster = Process::up(flags).await;
    let decode = cluster.worker_api("decode").await;
    for _ in 0..2 {
        cluster.generate(&sampled(&prompt(1, 100), 8)).await;
    }
    let router = Scrape::of(&cluster).await;
    for (name, label, value) in [
        ("num_requests_total", r#"engine_type="router""#, 2),
        ("prompt_tokens_total", "", 200),
        ("generation_tokens_total", "", 16),
        ("cached_tokens_total", r#"cache_source="device""#, 96),
        ("time_to_first_token_seconds_count", "", 2),
        ("inter_token_latency_seconds_bucket", r#"le="+Inf""#, 14),
    ] {
        assert_eq!(router.value(name, label), f64::from(value), "{name}");
    }

    let endless = with(sampled(&prompt(2, 40), 2000), json!({"sampling_params": {"n": 64}}));
    let stream = cluster.open_stream("/generate", &endless).await;
    let is_busy = async || {
        let (scrape, old) = (Scrape::of(&decode).await, get(&decode, "/get_load").await);
        let new = get(&cluster, "/v1/loads").await["loads"][1].take();
        let gauges = ["num_running_reqs", "num_queue_reqs", "token_usage", "gen_throughput", "cache_hit_rate"];
        let fields = ["num_running_reqs", "num_waiting_reqs", "num_used_tokens", "gen_throughput"];
        gauges.iter().all(|name| scrape.value(name, r#"engine_type="decode""#) > 0.0)
            && fields.iter().all(|name| new[name].as_f64().unwrap() > 0.0)
            && old[0]["num_tokens"].as_u64().unwrap() > 32 * 40
    };
    eventually("the gauges and the loads show it", is_busy).await;
    drop(stream);
    cluster.assert_clean().await;
    let (router, worker) = (Scrape::of(&cluster).await, Scrape::of(&decode).await);
    let ended = ["num_requests_total", "e2e_request_latency_seconds_count", "num_aborted_requests_total"];
    assert_eq!(ended.map(|name| router.value(name, "")), [2.0, 2.0, 1.0]);
    let gauges = ["num_running_reqs", "num_queue_reqs", "num_used_tokens", "max_total_num_tokens"];
    assert_eq!(gauges.map(|name| worker.value(name, "")), [0.0, 0.0, 0.0, 4096.0]);
    assert_eq!(get(&decode, "/get_load").await[0]["num_tokens"], 0);

    assert!(Scrape::of(&*Process::worker("decode", "").await).await.0.is_empty(), "they need --enable-metrics");
}
