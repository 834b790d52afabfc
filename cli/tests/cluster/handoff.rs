//! A prefill worker and a decode worker behave as one engine.

use serde_json::{Value, json};

use crate::harness::{Api, Process, bits, eventually, prompt, sampled, tiny_altered, with};
use crate::ranks_rig::Faults;

/// The cached and the transferred tokens of a short answer to `tokens`.
async fn sources(cluster: &Api, tokens: &[u32], fields: Value) -> (u64, u64) {
    let reply = cluster.generate(&with(sampled(tokens, 2), fields)).await;
    let count = |field: &str| reply["meta_info"][field].as_u64().unwrap();
    (count("cached_tokens"), count("transferred_tokens"))
}

#[tokio::test]
async fn decode_pulls_only_what_it_lacks_and_a_handoff_is_not_a_hit() {
    // With no hints, prefill cannot fetch what it lacks from decode.
    let cluster = Process::up("--policy round_robin").await;
    assert_eq!(sources(&cluster, &prompt(1, 100), json!({})).await, (0, 99));
    assert_eq!(cluster.metric("prefill", "baton_computed_tokens_total").await, 99);
    assert_eq!(cluster.metric("decode", "baton_computed_tokens_total").await, 2);

    // A full hit: prefill is not asked.
    assert_eq!(sources(&cluster, &prompt(1, 100), json!({})).await, (96, 0));
    assert_eq!(cluster.metric("prefill", "baton_cache_hit_tokens_total").await, 0);

    assert_eq!(sources(&cluster, &prompt(1, 200), json!({})).await, (96, 103));
    cluster.worker_api("decode").await.flush().await;
    assert_eq!(sources(&cluster, &prompt(1, 200), json!({})).await, (192, 199));
    // Prefill has to compute again what only decode holds, but it does not send it.
    cluster.worker_api("prefill").await.flush().await;
    assert_eq!(sources(&cluster, &prompt(1, 250), json!({})).await, (0, 57));
    cluster.assert_clean().await;
}

#[tokio::test]
async fn namespaces_share_no_page_and_each_finds_its_own() {
    let cluster = Process::up("").await;
    let namespaces = [
        json!({}),
        json!({"cache_salt": "a"}),
        json!({"extra_key": "a"}),
        json!({"cache_salt": "a", "extra_key": "bc"}),
        json!({"cache_salt": "ab", "extra_key": "c"}),
    ];
    for expected in [(0, 69), (64, 0)] {
        for namespace in &namespaces {
            assert_eq!(sources(&cluster, &prompt(1, 70), namespace.clone()).await, expected, "{namespace}");
        }
    }
    assert_eq!(sources(&cluster, &prompt(1, 70), json!({"cache_salt": "", "extra_key": null})).await, (64, 0));
    cluster.assert_clean().await;
}

#[tokio::test]
async fn samples_share_one_handoff_equal_one_engines_and_leave_with_their_client() {
    let ((cluster, _throttle), unified) = (Faults::throttled("up", "").await, Process::worker("decode", "").await);
    let body = json!({"prompt": [prompt(1, 50), prompt(2, 70)], "n": 4, "seed": 3, "logprobs": 1, "ignore_eos": true});
    let reply = cluster.ask("/v1/completions", &body).await;
    assert_eq!(reply["choices"], unified.ask("/v1/completions", &body).await["choices"]);
    let choices = reply["choices"].as_array().unwrap();
    assert!(choices.iter().map(|choice| choice["index"].as_u64().unwrap()).eq(0..8));
    assert_eq!(
        choices.iter().map(|choice| choice["logprobs"].to_string()).collect::<std::collections::HashSet<_>>().len(),
        8
    );
    assert_eq!(reply["usage"]["prompt_tokens"], 120);
    assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], 0);
    assert_eq!(cluster.metric("decode", "baton_handoffs_pulled_total").await, 2);

    let stream = cluster.open_stream("/v1/completions", &with(body, json!({"max_tokens": 1900}))).await;
    eventually("all eight run", async || cluster.workers().await[1]["running"] == 8).await;
    drop(stream);
    cluster.assert_clean().await;
    assert_eq!(cluster.metric("decode", "baton_aborts_total").await, 8);
}

#[tokio::test]
async fn every_token_has_its_logprobs_cold_and_warm() {
    let (cluster, unified) = (Process::up("").await, Process::worker("decode", "").await);
    let body = with(sampled(&prompt(1, 81), 6), json!({"logprob_start_len": 0, "top_logprobs_num": 5}));
    let reference = bits(&unified.generate(&body).await);
    for transferred in [80, 0] {
        let reply = cluster.generate(&body).await;
        assert_eq!(bits(&reply), reference);
        let meta = &reply["meta_info"];
        let alternatives = |field: &str| -> Vec<usize> {
            meta[field].as_array().unwrap().iter().map(|top| top.as_array().map_or(0, Vec::len)).collect()
        };
        assert_eq!(alternatives("input_top_logprobs"), [vec![0], vec![5; 80]].concat());
        assert_eq!(alternatives("output_top_logprobs"), [5; 6]);
        assert_eq!((&meta["cached_tokens"], &meta["transferred_tokens"]), (&json!(0), &json!(transferred)));
    }
    assert_eq!(cluster.metric("prefill", "baton_computed_tokens_total").await, 160);
    cluster.assert_clean().await;
}

#[tokio::test]
async fn workers_that_differ_are_not_paired_and_the_difference_is_named() {
    let altered = tiny_altered();
    let decode = Process::worker("decode", "").await;
    let request = sampled(&prompt(1, 60), 8);
    let reference = bits(&decode.generate(&request).await);
    let others = [
        ("weights", Process::serving("prefill", altered.path(), "").await),
        ("page_size", Process::worker("prefill", "--page-size 32").await),
    ];
    for (field, prefill) in others {
        let router = Process::router(&[&prefill], &[&decode]).await;
        router.flush().await;
        let reply = router.generate(&request).await;
        assert_eq!((bits(&reply), &reply["meta_info"]["transferred_tokens"]), (reference.clone(), &json!(0)));
        let workers = router.workers().await;
        let mismatch = workers[0]["mismatch"].as_str().unwrap();
        let names = |worker: &Value| mismatch.contains(worker["format"][field].as_str().unwrap());
        assert!(mismatch.contains(field) && workers.iter().all(names), "{mismatch}");
        router.wait_for_log(field).await;
        router.assert_clean().await;
    }
}

#[tokio::test]
async fn clients_that_leave_at_any_moment_leave_nothing_behind() {
    let cluster = Process::up("--max-total-tokens 1024 --chunked-prefill-size 64 --max-running-requests 4").await;
    let whole_pool = sampled(&prompt(0, 1000), 25);
    let reference = bits(&cluster.generate(&whole_pool).await);
    let leave = async |seed: u32| {
        let body = with(sampled(&prompt(seed, 30 + seed as usize * 4), 400), json!({"stream": seed.is_multiple_of(2)}));
        let patience = std::time::Duration::from_millis(u64::from(seed * 37 % 400));
        let _ = tokio::time::timeout(patience, async { cluster.open("/generate", &body).await.bytes().await }).await;
    };
    // On a busy machine, every client of a round may leave before its request has reached a worker.
    eventually("a request has been aborted", async || {
        futures_util::future::join_all((1..100).map(&leave)).await;
        cluster.assert_clean().await;
        cluster.metric("decode", "baton_aborts_total").await > 0
    })
    .await;
    assert_eq!(bits(&cluster.generate(&whole_pool).await), reference);
    cluster.assert_clean().await;
}
