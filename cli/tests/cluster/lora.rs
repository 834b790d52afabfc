//! LoRA adapters on real processes.

use std::path::PathBuf;

use baton_fixtures::{PROJECTIONS, SeededLora};
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::harness::{Api, Process, bits, fixture, prompt, read_json, sampled, with};
use crate::survival_rig::restart;
use crate::updates_rig::{Versions, assert_same, call};

/// Adapters of several ranks and targets for the tiny Llama.
fn adapters() -> (tempfile::TempDir, [PathBuf; 3]) {
    let folder = tempfile::tempdir().unwrap();
    let paths =
        [(1, 8, PROJECTIONS), (2, 16, PROJECTIONS), (3, 4, &["q_proj", "v_proj"])].map(|(seed, rank, targets)| {
            let path = folder.path().join(seed.to_string());
            SeededLora::new(seed, rank, targets).write(&fixture("tiny-llama3"), &path);
            path
        });
    (folder, paths)
}

fn using(adapter: &str) -> Value {
    with(sampled(&prompt(1, 50), 10), json!({"lora_path": adapter}))
}

async fn load(server: &Api, name: &str, path: &PathBuf) -> Value {
    call(server, "/load_lora_adapter", json!({"lora_name": name, "lora_path": path, "pinned": true})).await
}

pub async fn assert_same_bits_everywhere(format: &str, split: &str) {
    let (_folder, paths) = adapters();
    let [a, b, c] = paths.each_ref().map(|path| path.display());
    let alone = Process::worker("decode", &format!("{format} --lora-paths a={a} b={b} c={c}")).await;
    let mut references = Vec::new();
    for name in ["", "a", "b", "c"] {
        let reply = alone.generate(&using(name)).await;
        assert!(
            references.iter().all(|(_, other)| bits(other) != bits(&reply)) && reply["meta_info"]["cached_tokens"] == 0
        );
        references.push((name, reply));
    }
    let cluster = Process::up(&format!("{format} {split} --lora-paths a={a} b={b}")).await;
    assert_eq!(load(&cluster, "c", &paths[2]).await["loaded_adapters"].as_object().unwrap().len(), 3);
    let ask = async |(name, reference): &(&str, Value)| {
        let reply = cluster.generate(&using(name)).await;
        assert_same(&reply, reference);
        assert_eq!(reply["meta_info"]["transferred_tokens"], 49);
    };
    join_all(references.iter().map(ask)).await;
    let batch = json!({"input_ids": vec![prompt(1, 50); 4], "lora_path": [null, "a", "b", "c"]});
    let replies = cluster.generate(&with(using(""), batch)).await;
    replies
        .as_array()
        .unwrap()
        .iter()
        .zip(&references)
        .for_each(|(reply, (_, reference))| assert_same(reply, reference));
}

#[tokio::test]
async fn an_adapter_has_the_same_bits_alone_beside_others_across_a_handoff_and_under_ranks() {
    assert_same_bits_everywhere("", "--chunked-prefill-size 24").await;
    assert_same_bits_everywhere("--quantization int4", "--tp-size 2 --pp-size 2").await;
}

#[tokio::test]
async fn two_adapters_under_one_name_never_share_a_page_and_one_outlives_an_update_and_a_restart() {
    let ((_folder, paths), versions) = (adapters(), Versions::of("tiny-llama3", 2));
    let (cluster, mut replies) = (Process::up("").await, Vec::new());
    for at in [0, 1, 0] {
        load(&cluster, "policy", &paths[at]).await;
        replies.push(cluster.generate(&using("policy")).await);
        cluster.assert_clean().await;
    }
    assert_eq!(Vec::from_iter(replies.iter().map(|reply| &reply["meta_info"]["cached_tokens"])), [0, 0, 48]);
    assert_same(&replies[2], &replies[0]);
    assert_ne!(replies[1]["meta_info"]["system_fingerprint"], replies[0]["meta_info"]["system_fingerprint"]);

    versions.update(&cluster, 1).await;
    restart(&cluster, &cluster.workers().await[1], libc::SIGKILL).await;
    let references =
        versions.references(&format!("--lora-paths policy={}", paths[0].display()), &[using("policy")]).await;
    assert_same(&cluster.generate(&using("policy")).await, &references[1][0]);

    call(&cluster, "/unload_lora_adapter", json!({"lora_name": "policy"})).await;
    for (route, body) in [("/generate", using("policy")), ("/unload_lora_adapter", json!({"lora_name": "policy"}))] {
        let (status, reply) = cluster.post(route, &body).await;
        assert!(status == 400 && reply["error"]["message"].as_str().unwrap().contains("no adapter named"), "{reply}");
    }
}

#[tokio::test]
async fn a_router_sends_an_adapters_requests_to_the_workers_that_hold_it_however_they_name_it() {
    let (_folder, paths) = adapters();
    let start = || Process::worker("decode", "--served-model-name tiny");
    let (plain, holder) = tokio::join!(start(), start());
    let router = Process::router(&[], &[&plain, &holder]).await;
    load(&holder, "poet", &paths[0]).await;
    let chat =
        json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "temperature": 0, "logprobs": true});
    let ask = async |server: &Api, names: Value| server.ask("/v1/chat/completions", &with(chat.clone(), names)).await;
    let adapted = ask(&holder, json!({"lora_path": "poet"})).await;
    for model in ["tiny:poet", "poet", "default:poet", "tiny:poet"] {
        let reply = ask(&router, json!({"model": model})).await;
        assert_eq!((&reply["model"], &reply["choices"]), (&json!("tiny:poet"), &adapted["choices"]), "{model}");
    }
    let base = ask(&router, json!({"model": "llama3:8b"})).await;
    assert!(base["model"] == "tiny" && base["choices"] != adapted["choices"]);
    assert_eq!(router.post("/v1/chat/completions", &with(chat.clone(), json!({"model": "tiny:typo"}))).await.0, 400);
    let models: Value = serde_json::from_str(&router.get("/v1/models").await.1).unwrap();
    assert_eq!((&models["data"][1]["id"], &models["data"][1]["parent"]), (&json!("tiny:poet"), &json!("tiny")));

    let config = paths[1].join("adapter_config.json");
    std::fs::write(&config, with(read_json(&config), json!({"use_dora": true})).to_string()).unwrap();
    let (status, reply) = router.post("/load_lora_adapter", &json!({"lora_name": "poet", "lora_path": paths[1]})).await;
    assert!(status == 400 && reply["error_message"].as_str().unwrap().contains("use_dora"), "{reply}");
    assert_eq!(ask(&router, json!({"model": "tiny:poet"})).await["choices"], adapted["choices"]);
}
