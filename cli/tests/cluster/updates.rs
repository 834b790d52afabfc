//! New weights, pauses and released memory on real processes.

use std::cell::Cell;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::harness::{Process, bits, copy_of, eventually, fixture, pid, prompt, sampled, with};
use crate::updates_rig::{Switches, UPDATE, Versions, assert_same, begin, call, long_answer, version_of};

const TINY: &str = "tiny-llama3";

fn cached(reply: &Value) -> u64 {
    reply["meta_info"]["cached_tokens"].as_u64().unwrap()
}

#[tokio::test]
async fn under_load_every_answer_has_the_bits_of_a_fresh_server_on_its_version_and_old_pages_return() {
    let (versions, store) = (Versions::of(TINY, 3), tempfile::tempdir().unwrap());
    let bodies = Vec::from_iter((0..8).map(|at| sampled(&prompt(at % 3, 60 + 25 * at as usize), 30)));
    let references = versions.references("", &bodies).await;
    let tiers = format!("--max-total-tokens 768 --hicache-ratio 2 --hicache-storage {}", store.path().display());
    let cluster = Process::up(&format!("--prefill 2 --decode 2 {tiers}")).await;
    let (current, answered, is_over) = (Cell::new(Some(0)), Cell::new(0), Cell::new(false));
    let client = async |first: usize| {
        for at in (first..).map(|at| at % bodies.len()).take_while(|_| !is_over.get()) {
            let (before, reply) = (current.get(), cluster.generate(&bodies[at]).await);
            assert_same(&reply, &references[version_of(&reply)][at]);
            assert!(before.is_none() || before != current.get() || before == Some(version_of(&reply)));
            assert_eq!(reply["meta_info"].get("handoff_fallback"), None);
            answered.set(answered.get() + 1);
        }
    };
    let trainer = async {
        for version in [1, 2, 1, 0] {
            let before = answered.get();
            eventually("every prompt has been answered", async || answered.get() >= before + 4 * bodies.len()).await;
            current.set(None);
            versions.update(&cluster, version).await;
            current.set(Some(version));
        }
        is_over.set(true);
    };
    tokio::join!(join_all((0..4).map(|at| client(2 * at))), trainer);
    let unseen = sampled(&prompt(7, 100), 1);
    let mut hits = Vec::new();
    for version in [0, 1, 0, 1] {
        versions.update(&cluster, version).await;
        hits.push(cached(&cluster.generate(&unseen).await));
        cluster.assert_clean().await;
    }
    assert_eq!(hits, [0, 0, 96, 96]);
    assert!(!cluster.log().contains("WARN"), "{}", cluster.log());
}

pub async fn assert_updates(name: &str, split: &str, format: &str) {
    let (versions, body) = (Versions::of(name, 2), sampled(&prompt(1, 50), 8));
    let references = versions.references(format, std::slice::from_ref(&body)).await;
    assert_ne!(bits(&references[0][0]), bits(&references[1][0]));
    let cluster = Process::serving("up", &versions.paths[0], &format!("{split} {format}")).await;
    for version in [1, 0] {
        versions.update(&cluster, version).await;
        assert_same(&cluster.generate(&body).await, &references[version][0]);
    }
    call(&cluster, "/release_memory_occupation", json!({})).await;
    versions.update(&cluster, 1).await;
    call(&cluster, "/resume_memory_occupation", json!({"tags": ["kv_cache"]})).await;
    let reply = cluster.generate(&body).await;
    assert_same(&reply, &references[1][0]);
    assert_eq!((cached(&reply), &reply["meta_info"]["transferred_tokens"]), (0, &json!(49)));
}

#[tokio::test]
async fn an_update_and_a_release_work_under_any_ranks_and_format() {
    assert_updates(TINY, "--tp-size 2 --pp-size 2", "--quantization int8").await;
    assert_updates("tiny-qwen3_next", "--tp-size 2 --ep-size 2 --transport quic", "--kv-cache-dtype int8").await;
    assert_updates("tiny-gemma3", "--transport tcp --weight-cache-size 0", "").await;
}

#[tokio::test]
async fn a_bad_partial_or_mismatched_checkpoint_changes_no_worker() {
    let (cluster, body) = (Process::up("").await, sampled(&prompt(1, 40), 8));
    let before = cluster.generate(&body).await;
    let [cut, other_rope] = [(); 2].map(|()| copy_of(TINY));
    let weights = std::fs::read(cut.path().join("model.safetensors")).unwrap();
    std::fs::write(cut.path().join("model.safetensors"), &weights[..weights.len() - 1]).unwrap();
    let config = with(crate::harness::read_json(&fixture(TINY).join("config.json")), json!({"rms_norm_eps": 0.5}));
    std::fs::write(other_rope.path().join("config.json"), config.to_string()).unwrap();
    for (body, cause) in [
        (json!({"model_path": cut.path()}), "model.safetensors"),
        (json!({"model_path": other_rope.path()}), "rms_norm_eps"),
        (json!({"model_path": fixture("tiny-qwen3")}), "model type"),
        (json!({"model_path": cut.path().join("absent")}), "there is no folder or file"),
        (json!({"model_path": other_rope.path().join("model.safetensors")}), "give the folder"),
        (json!({"model_path": fixture(TINY), "weight_version": "a\nb"}), "weight_version"),
        (json!({"model_path": fixture(TINY), "files": ["delta"]}), "files"),
        (json!({}), "model_path is required"),
    ] {
        let (status, reply) = cluster.post(UPDATE, &body).await;
        assert_eq!((status, &reply["success"]), (400, &json!(false)));
        assert!(reply["message"].as_str().unwrap().contains(cause), "{reply}");
    }
    let after = cluster.generate(&body).await;
    assert_same(&after, &before);
    assert_eq!((&after["meta_info"]["weight_version"], cached(&after)), (&json!("default"), 32));
}

#[tokio::test]
async fn an_answer_keeps_its_weights_through_an_update_and_through_its_workers_death() {
    let (versions, switches) = (Versions::of(TINY, 2), Switches::new());
    let references = versions.references("", &[long_answer()]).await;
    let cluster = switches.serving("up", &versions.paths[0], "--decode 2").await;
    switches.set("slow", true);
    let old = begin(&cluster, long_answer()).await;
    versions.update(&cluster, 1).await;
    Process::signal(pid(&crate::survival_rig::busy_decoder(&cluster).await), libc::SIGKILL);
    switches.set("slow", false);
    assert_same(&old.await.unwrap(), &references[0][0]);
    cluster.wait_for_workers().await;
    assert!(cluster.workers().await.iter().all(|worker| worker["weight_version"] == "1"));
}

#[tokio::test]
async fn with_room_for_one_set_of_weights_old_answers_end_first_and_new_requests_wait() {
    let (versions, switches) = (Versions::of(TINY, 2), Switches::new());
    let references = versions.references("", &[long_answer()]).await;
    let cluster = switches.serving("up", &versions.paths[0], "").await;
    ["slow", "cramped"].into_iter().for_each(|name| switches.set(name, true));
    let old = begin(&cluster, long_answer()).await;
    let new = async {
        cluster.assert_logged("no room for two sets", 2).await;
        let hurry = async {
            eventually("it waits", async || cluster.workers().await[1]["waiting"] == 1).await;
            switches.set("slow", false);
        };
        let body = long_answer();
        tokio::join!(cluster.generate(&body), hurry).0
    };
    let (_, new) = tokio::join!(versions.update(&cluster, 1), new);
    assert_same(&old.await.unwrap(), &references[0][0]);
    assert_same(&new, &references[1][0]);
}

#[tokio::test]
async fn an_answer_that_a_pause_lets_span_an_update_says_where_and_goes_on_as_a_fresh_server_would() {
    let (versions, switches) = (Versions::of(TINY, 2), Switches::new());
    let references = versions.references("", &[long_answer()]).await;
    let fresh = Process::serving("decode", &versions.paths[1], "").await;
    let cluster = switches.serving("up", &versions.paths[0], "--weight-version 0").await;
    for mode in ["retract", "in_place"] {
        switches.set("slow", true);
        let answer = begin(&cluster, long_answer()).await;
        call(&cluster, "/pause_generation", json!({"mode": mode})).await;
        switches.set("slow", false);
        assert_eq!(versions.update(&cluster, 1).await["num_paused_requests"], 1);
        call(&cluster, "/continue_generation", json!({})).await;
        let reply = answer.await.unwrap();
        let (meta, at) =
            (&reply["meta_info"], reply["meta_info"]["weight_versions"][1]["start"].as_u64().unwrap() as usize);
        let spans = json!([{"version": "0", "start": 0, "end": at}, {"version": "1", "start": at, "end": 200}]);
        assert_eq!((&meta["weight_versions"], &meta["weight_version"]), (&spans, &json!("1")));
        let logprobs = |reply: &Value| reply["meta_info"]["output_token_logprobs"].as_array().unwrap().clone();
        assert_eq!(logprobs(&reply)[..at], logprobs(&references[0][0])[..at]);
        let output: Vec<u32> = serde_json::from_value(reply["output_ids"].clone()).unwrap();
        let rest = fresh.generate(&sampled(&[&prompt(9, 70), &output[..at]].concat(), 200 - at)).await;
        assert_eq!(logprobs(&reply)[at..], logprobs(&rest));
        assert!(references.iter().all(|it| it[0]["meta_info"]["system_fingerprint"] != meta["system_fingerprint"]));
        versions.update(&cluster, 0).await;
    }
}

#[tokio::test]
async fn a_pause_without_an_update_changes_no_bit_and_an_abort_returns_the_tokens_so_far() {
    let (switches, body) = (Switches::new(), long_answer());
    let cluster = switches.serving("up", &fixture(TINY), "").await;
    let reference = cluster.generate(&body).await;
    let stops = [("/pause_generation", json!({"mode": "retract"})), ("/pause_generation", json!({"mode": "in_place"}))];
    for (route, stop) in stops.into_iter().chain([("/release_memory_occupation", json!({}))]) {
        switches.set("slow", true);
        let answer = begin(&cluster, body.clone()).await;
        call(&cluster, route, stop.clone()).await;
        switches.set("slow", false);
        if stop["mode"] == "retract" {
            cluster.flush().await;
        }
        assert!(!answer.is_finished() && cluster.get("/health").await.0 == 200);
        call(&cluster, "/continue_generation", json!({})).await;
        call(&cluster, "/resume_memory_occupation", json!({})).await;
        assert_same(&answer.await.unwrap(), &reference);
    }
    switches.set("slow", true);
    let answer = begin(&cluster, body.clone()).await;
    call(&cluster, "/pause_generation", json!({})).await;
    let (partial, samples) = (answer.await.unwrap(), with(body, json!({"sampling_params": {"n": 3}})));
    let tokens = partial["output_ids"].as_array().unwrap();
    assert_eq!(partial["meta_info"]["finish_reason"]["type"], "abort");
    assert!(tokens.len() >= 3 && reference["output_ids"].as_array().unwrap().starts_with(tokens));
    let abort_again = async {
        eventually("it waits", async || cluster.workers().await[1]["requests"] == 1).await;
        call(&cluster, "/pause_generation", json!({"mode": "abort"})).await
    };
    let (queued, _) = tokio::join!(cluster.generate(&samples), abort_again);
    assert!(
        queued.as_array().unwrap().iter().all(|it| it["meta_info"]["finish_reason"]["type"] == "abort"),
        "{queued}"
    );
    cluster.assert_clean().await;
}

#[tokio::test]
async fn every_api_gives_the_weight_version_and_only_the_operator_changes_anything() {
    let cluster = Process::up("--api-key client-key --admin-api-key admin-key").await;
    let (client, admin) = (cluster.with_key("client-key"), cluster.with_key("admin-key"));
    let routes = "update_weights_from_disk update_weight_version load_lora_adapter unload_lora_adapter v1/load_lora_adapter \
                  pause_generation continue_generation release_memory_occupation resume_memory_occupation";
    for server in [&client, &client.worker_api("decode").await.with_key("client-key")] {
        for route in routes.split_whitespace() {
            assert_eq!(server.post(&format!("/{route}"), &json!({})).await.0, 401, "{route}");
        }
    }
    call(&admin, "/update_weight_version", json!({"new_version": "step-7"})).await;
    assert_eq!(client.get("/get_weight_version").await.1, r#"{"weight_version":"step-7"}"#);
    let messages = json!([{"role": "user", "content": "Hi"}]);
    for (route, body, pointer) in [
        ("/generate", json!({"text": "Hi"}), "/meta_info/weight_version"),
        ("/v1/completions", json!({"prompt": "Hi"}), "/metadata/weight_version"),
        ("/v1/chat/completions", json!({"messages": messages, "max_tokens": 2}), "/metadata/weight_version"),
        ("/v1/responses", json!({"input": "Hi", "max_output_tokens": 2}), "/weight_version"),
        ("/v1/responses", json!({"input_ids": [5, 6], "max_output_tokens": 2}), "/weight_version"),
        ("/v1/messages", json!({"input_ids": [5, 6], "max_tokens": 2}), "/weight_version"),
        ("/v1/messages", json!({"messages": messages, "max_tokens": 2}), "/weight_version"),
    ] {
        assert_eq!(client.ask(route, &body).await.pointer(pointer), Some(&json!("step-7")), "{route}");
    }
    assert_eq!(client.post("/v1/messages", &json!({"input_ids": [5], "messages": [5], "max_tokens": 2})).await.0, 400);
}

#[tokio::test]
async fn a_release_frees_the_weights_that_an_answer_from_before_an_update_is_on() {
    let (versions, switches, cache) = (Versions::of(TINY, 2), Switches::new(), tempfile::tempdir().unwrap());
    let flags = format!("--weight-cache-dir {}", cache.path().display());
    for is_paused in [false, true] {
        let worker = switches.serving("decode", &versions.paths[0], &flags).await;
        let is_mapped =
            || std::fs::read_to_string(format!("/proc/{}/maps", worker.pid())).unwrap().contains(".weights");
        switches.set("slow", true);
        let old = begin(&worker, long_answer()).await;
        versions.update(&worker, 1).await;
        if is_paused {
            call(&worker, "/pause_generation", json!({"mode": "in_place"})).await;
        }
        assert!(is_mapped());
        switches.set("slow", false);
        call(&worker, "/release_memory_occupation", json!({})).await;
        assert!(!is_mapped());
        call(&worker, "/resume_memory_occupation", json!({})).await;
        call(&worker, "/continue_generation", json!({})).await;
        let spans = old.await.unwrap()["meta_info"]["weight_versions"].as_array().unwrap().len();
        assert_eq!(spans, 1 + usize::from(is_paused));
    }
}

#[tokio::test]
async fn workers_with_different_weights_get_no_one_name_and_free_an_update_that_was_refused() {
    let (versions, caches) = (Versions::of(TINY, 2), [(); 2].map(|()| tempfile::tempdir().unwrap()));
    let start = async |at: usize, flags| {
        let flags = format!("--served-model-name m --weight-cache-dir {} {flags}", caches[at].path().display());
        Process::serving("decode", &versions.paths[0], &flags).await
    };
    let (plain, quantized) = tokio::join!(start(0, ""), start(1, "--quantization int8"));
    let router = Process::router(&[], &[&plain, &quantized]).await;
    for (route, body, cause) in [
        ("/update_weight_version", json!({"new_version": "1"}), "different weights"),
        (UPDATE, json!({"model_path": versions.paths[1]}), "load them differently"),
    ] {
        let (status, reply) = router.post(route, &body).await;
        assert!(status == 400 && reply["message"].as_str().unwrap().contains(cause), "{reply}");
    }
    let packed = |cache: &tempfile::TempDir| std::fs::read_dir(cache.path()).unwrap().count();
    eventually("each has only its first weights", async || caches.iter().all(|cache| packed(cache) == 1)).await;
}

#[tokio::test]
async fn a_hundred_updates_leave_no_mapping_thread_or_packed_file_behind() {
    let (versions, cache) = (Versions::of(TINY, 5), tempfile::tempdir().unwrap());
    let worker = Process::worker("decode", &format!("--weight-cache-dir {}", cache.path().display())).await;
    let count = |folder: &str| std::fs::read_dir(folder).unwrap().count();
    let held = || {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", worker.pid())).unwrap();
        let [threads, files] = ["task", "fd"].map(|name| count(&format!("/proc/{}/{name}", worker.pid())));
        [maps.matches(".weights").count(), count(cache.path().to_str().unwrap()), threads, files]
    };
    let mut early = [0; 4];
    for step in 1..=100 {
        versions.update(&worker, 1 + step % 4).await;
        worker.generate(&sampled(&prompt(step as u32, 20), 2)).await;
        early = if step == 5 { held() } else { early };
    }
    assert_eq!(early[1], 3, "the first weights stay packed, with the last two");
    eventually("it holds no more", async || held().iter().zip(early).all(|(&now, early)| now <= early)).await;
}
