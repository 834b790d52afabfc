//! Which workers exchange pages, over what, and who may say so.

use std::io::ErrorKind;
use std::path::Path;

use serde_json::{Value, json};

use crate::harness::{Process, bits, fixture, prompt, read_json, tiny_copy, with};
use crate::hints_rig::{TestNamespace, hinted};
use crate::transfer_rig::*;

/// Negates the first layer's keys.
fn alter_attention(model: &Path) {
    let path = model.join("model.safetensors");
    let mut file = std::fs::read(&path).unwrap();
    let start = 8 + u64::from_le_bytes(*file.first_chunk().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&file[8..start]).unwrap();
    let offset = |end: usize| header["model.layers.0.self_attn.k_proj.weight"]["data_offsets"][end].as_u64().unwrap();
    file[start..][offset(0) as usize..offset(1) as usize].chunks_mut(2).for_each(|value| value[1] ^= 0x80);
    std::fs::write(path, file).unwrap();
}

#[tokio::test]
async fn a_handoff_over_quic_gives_the_bits_of_a_unified_server() {
    let (cluster, unified) = (Process::up("--transport quic").await, Process::worker("decode", "").await);
    let reply = cluster.generate(&request(1)).await;
    assert_eq!((bits(&reply), transferred(&reply)), (bits(&unified.generate(&request(1)).await), PROMPT_TOKENS - 1));
    assert!(cluster.metric("decode", r#"baton_transfer_reads_total{transport="quic",outcome="ok"}"#).await > 0);
    assert!(!cluster.log().contains("over tcp"));
    cluster.assert_clean().await;
}

#[tokio::test]
async fn a_decode_worker_that_is_pointed_at_an_unlike_peer_names_the_difference_and_computes_for_itself() {
    let retokenized = tiny_copy();
    let path = retokenized.path().join("tokenizer.json");
    let tokenizer = with(read_json(&path), json!({"normalizer": {"type": "Lowercase"}}));
    std::fs::write(path, tokenizer.to_string()).unwrap();
    let decode = Process::worker("decode", "--transport tcp").await;
    let reference = bits(&decode.generate(&request(1)).await);
    let unlike = [
        ("page_size", Process::worker("prefill", "--page-size 32").await),
        ("tokenizer", Process::serving("prefill", retokenized.path(), "").await),
        ("--transport", Process::worker("prefill", "--transport quic").await),
    ];
    for (field, prefill) in unlike {
        decode.flush().await;
        let reply = decode.generate(&by(&prefill, request(1)).await).await;
        assert_eq!((bits(&reply), transferred(&reply)), (reference.clone(), 0));
        if field == "--transport" {
            decode.wait_for_log("--transport (tcp here, quic there)").await;
        } else {
            let value = async |worker: &Process| worker.workers().await[0]["format"][field].clone();
            let (ours, theirs) = (value(&decode).await, value(&prefill).await);
            decode.wait_for_log(&format!("{field} ({ours} here, {theirs} there)")).await;
            prefill.wait_for_log(&format!("{field} ({theirs} here, {ours} there)")).await;
        }
        prefill.assert_clean().await;
    }
    decode.assert_clean().await;
}

#[tokio::test]
async fn two_revisions_of_the_weights_are_never_blended() {
    let (old, new) = (fixture("tiny-llama3"), tiny_copy());
    alter_attention(new.path());
    let pair =
        async |model| (Process::serving("prefill", model, "").await, Process::serving("decode", model, "").await);
    let pairs = [pair(&old).await, pair(new.path()).await];
    let mut references = Vec::new();
    for (revision, (_, decode)) in pairs.iter().enumerate() {
        references.push(bits(&decode.generate(&request(1)).await));
        for (other, (prefill, _)) in pairs.iter().enumerate() {
            decode.flush().await;
            let reply = decode.generate(&by(prefill, request(1)).await).await;
            assert_eq!((&bits(&reply), transferred(&reply) > 0), (&references[revision], other == revision));
        }
    }
    assert_ne!(references[0], references[1]);

    let router = Process::router(&[&pairs[1].0, &pairs[0].0], &[&pairs[0].1, &pairs[1].1]).await;
    let salted = async |salt: u32| router.generate(&with(request(1), json!({"cache_salt": salt.to_string()}))).await;
    let replies = futures_util::future::join_all((0..8).map(salted)).await;
    assert!(replies.iter().all(|reply| references.contains(&bits(reply))));
    assert!(replies.iter().any(|reply| transferred(reply) > 0));
    router.assert_clean().await;
}

#[tokio::test]
async fn no_port_of_a_worker_serves_another_secret_or_none() {
    let folder = tempfile::tempdir().unwrap();
    let [ours, theirs] = ["this cluster's secret", "another cluster's secret"].map(|text| {
        let path = folder.path().join(text.len().to_string());
        std::fs::write(&path, text).unwrap();
        format!("--cluster-secret-file {}", shlex::try_quote(path.to_str().unwrap()).unwrap())
    });
    let prefill = Process::worker("prefill", &ours).await;
    for flags in [&*theirs, ""] {
        let stranger = Process::worker("decode", flags).await;
        assert_eq!(transferred(&stranger.generate(&by(&prefill, request(1)).await).await), 0);
        stranger.wait_for_log("the cluster secrets differ").await;
    }
    assert_eq!(prefill.metric("prefill", "baton_computed_tokens_total").await, 0);
    for secret in ["another cluster's secret", ""] {
        let token = baton_transfer::ClusterSecret::new(secret).link_token();
        let link =
            baton_server::WorkerClient::new(&prefill.url().parse().unwrap(), &token, crate::harness::TEST_TIMEOUT)
                .unwrap();
        assert!(matches!(link.flush_cache().await, Err(baton_server::LinkError::SecretRefused)));
    }
    assert_eq!(prefill.post("/internal/generate", &json!({})).await.0, 401);

    let member = Process::worker("decode", &ours).await;
    assert_eq!(transferred(&member.generate(&by(&prefill, request(1)).await).await), PROMPT_TOKENS - 1);
    for role in ["prefill", "decode"] {
        let refusal = Process::refusal(&format!("{role} --host 0.0.0.0 --port 0"), &fixture("tiny-llama3"));
        assert!(refusal.contains("needs a cluster secret"), "{refusal}");
    }
}

#[tokio::test]
async fn bootstrap_fields_name_a_prefill_worker_for_each_prompt() {
    let start = |role| Process::worker(role, "");
    let (first, second, decode) = tokio::join!(start("prefill"), start("prefill"), start("decode"));
    let ports = [control_address(&first).await.port(), control_address(&second).await.port()];
    let batch = json!({"prompt": [prompt(1, 40), prompt(2, 50), prompt(3, 60)], "n": 2, "max_tokens": 2,
        "bootstrap_host": ["localhost", "127.0.0.1", null], "bootstrap_port": [ports[0], ports[1], null],
        "bootstrap_room": [1, 2, 3]});
    decode.ask("/v1/completions", &batch).await;
    assert_eq!(first.metric("prefill", "baton_computed_tokens_total").await, 39);
    assert_eq!(second.metric("prefill", "baton_computed_tokens_total").await, 49);

    // For a chat with several samples, SGLang's router sends an item for each.
    let chat = json!({"messages": [{"role": "user", "content": "Pass the baton. ".repeat(4)}], "n": 2, "max_tokens": 2,
        "bootstrap_host": ["127.0.0.1", "127.0.0.1"], "bootstrap_port": [ports[0], ports[0]]});
    decode.ask("/v1/chat/completions", &chat).await;
    assert_eq!(first.metric("prefill", "baton_handoffs_served_total").await, 2);

    let (port, host) = ("bootstrap_port", "bootstrap_host");
    for (field, value) in [(port, json!(0)), (port, json!(65536)), (port, json!([ports[0]])), (host, json!(7))] {
        let (status, reply) = decode.post("/v1/completions", &with(batch.clone(), json!({field: value}))).await;
        assert_eq!((status, &reply["error"]["param"]), (400, &json!(field)), "{reply}");
    }
}

#[tokio::test]
async fn a_router_dials_no_address_that_a_client_gives_it() {
    let cluster = Process::up("").await;
    let tcp = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let udp = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    for (seed, bait) in [(1, tcp.local_addr().unwrap()), (2, udp.local_addr().unwrap())] {
        let fields = json!({"bootstrap_host": "127.0.0.1", "bootstrap_port": bait.port(), "bootstrap_room": 1,
            "prefill": bait, "routing_key": bait,
            "kv_transfer_params": {"remote_host": "127.0.0.1", "remote_port": bait.port()}});
        let pages = TestNamespace::NONE.default_ids(&prompt(seed, PROMPT_TOKENS as usize));
        let body = hinted(&with(request(seed), fields), &bait.to_string(), &pages);
        let call = client.post(format!("{}/generate", cluster.url())).json(&body);
        let headers = ["x-prefiller-host-port", "x-prefiller-url", "x-smg-routing-key", "x-forwarded-host", "host"];
        let call = headers.iter().fold(call, |call, &name| call.header(name, bait.to_string()));
        assert_eq!(transferred(&call.send().await.unwrap().json().await.unwrap()), PROMPT_TOKENS - 1);
    }
    tcp.set_nonblocking(true).and_then(|()| udp.set_nonblocking(true)).unwrap();
    assert_eq!(tcp.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(udp.recv(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn the_benchmark_moves_the_pages_that_it_reports() {
    for transport in ["shm", "tcp", "quic"] {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_baton"));
        let output = command.args("bench transfer --mib 2 --layers 7 --json --transport".split(' ')).arg(transport);
        let report: Value = serde_json::from_slice(&output.output().unwrap().stdout).unwrap();
        assert_eq!((&report["bytes"], &report["run_bytes"]), (&json!(5 * 374_400), &json!(7 * 12_480)));
        assert!(report["gigabytes_per_second"].as_f64().unwrap() > 0.0);
    }
}
