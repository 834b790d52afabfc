//! A model with a recurrent state: where its snapshots are, and what a bad or missing one costs.
//!
//! `families` has its bits from each tier, across a hand-off, after preemption and through a worker's death.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use baton_server::Explanation;
use serde_json::{Value, json};

use crate::harness::{Api, Process, bits, eventually, fixture, prompt, sampled, with};
use crate::hints_rig::{TestNamespace, control, held, hinted, served};
use crate::ranks_rig::{Faults, batched_references, expect_bits, worker};

/// Its first layer is recurrent.
const MODEL: &str = "tiny-qwen3_5";
const INTERVAL: &str = "--mamba-track-interval 128";

/// Sends `body`, checks its bits against those of a `cold` worker, and gives the reply.
async fn ask(server: &Api, cold: &Api, body: &Value) -> Value {
    cold.flush().await;
    let (reply, reference) = tokio::join!(server.generate(body), cold.generate(body));
    assert!(bits(&reply) == bits(&reference), "an answer differs after a hit of {:?}", served(&reply));
    reply
}

/// The first `shared` tokens of `document`, and then others.
fn branch(document: &[u32], shared: usize, seed: u32) -> Vec<u32> {
    [&document[..shared], &prompt(seed, 40)].concat()
}

#[tokio::test]
async fn the_next_turn_hits_all_but_the_last_page_of_the_turn_before() {
    let (server, cold) = tokio::join!(worker(MODEL, "--steps-in-flight 2"), worker(MODEL, ""));
    let mut history = Vec::new();
    for (turn, answer) in [(1, 30), (2, 300), (3, 1), (4, 9)] {
        let whole_pages = history.len().saturating_sub(1) as u64 / 16 * 16;
        history.extend(prompt(turn, 27));
        let reply = ask(&server, &cold, &sampled(&history, answer)).await;
        assert_eq!(served(&reply), [whole_pages, 0, 0, 0], "turn {turn}");
        history.extend(serde_json::from_value::<Vec<u32>>(reply["output_ids"].clone()).unwrap());
    }
    server.assert_clean().await;
    // Each turn leaves at most three snapshots, and the interval one.
    let snapshots = server.workers().await[0]["snapshot_pages"]["cached"].as_u64().unwrap();
    assert!((4..=13).contains(&snapshots), "{snapshots} snapshots for {} pages", history.len() / 16);
    assert_eq!(server.metric("decode", "baton_snapshot_cached_pages").await, snapshots);
}

#[tokio::test]
async fn a_prompt_that_parts_from_another_hits_the_last_snapshot_before_that_and_is_told_so() {
    let (model, document) = (fixture(MODEL), prompt(1, 400));
    let (cluster, cold) = tokio::join!(Process::serving("up", &model, INTERVAL), worker(MODEL, ""));
    cluster.generate(&sampled(&document, 1)).await;
    let first = with(sampled(&branch(&document, 310, 2), 4), json!({"rid": "first"}));
    assert_eq!(served(&ask(&cluster, &cold, &first).await)[0], 256);
    let explanation: Explanation = serde_json::from_str(&cluster.get("/explain?id=first").await.1).unwrap();
    let part = &explanation.prompts[0].kv[1];
    assert!((part.start, part.tokens) == (256, 48) && part.why.as_ref().unwrap().contains("no snapshot"), "{part:?}");
    assert_eq!(served(&ask(&cluster, &cold, &sampled(&branch(&document, 310, 3), 4)).await)[0], 304);
    cluster.command("verify");
}

#[tokio::test]
async fn a_peer_gives_its_last_snapshot_to_its_own_tenant_alone_under_any_split() {
    let (tp, pp) = (format!("{INTERVAL} --tp-size 2"), "--pp-size 2");
    let (first, fresh, cold) = tokio::join!(worker(MODEL, &tp), worker(MODEL, pp), worker(MODEL, ""));
    let (peer, document) = (control(&first).await, prompt(1, 513));
    let moved = async || fresh.metric("decode", "baton_handoff_bytes_total").await;
    for (salt, tokens, restored) in [("tenant-A", document.clone(), 512), ("租户 β", branch(&document, 310, 2), 256)]
    {
        let (space, stranger) = (TestNamespace(salt, ""), TestNamespace("other", salt));
        first.generate(&space.body(&document)).await;
        let (ids, before) = (space.default_ids(&document), moved().await);
        let reply = fresh.generate(&hinted(&stranger.body(&tokens), &peer, &ids)).await;
        assert_eq!((served(&reply), moved().await), ([0; 4], before));

        let body = with(sampled(&tokens, 64), json!({"cache_salt": salt}));
        let (request, reference) = (hinted(&body, &peer, &ids), bits(&cold.generate(&body).await));
        let reply = fresh.generate(&request).await;
        assert_eq!((served(&reply), bits(&reply)), ([0, 0, 0, restored], reference), "{salt}");
    }
    fresh.assert_clean().await;
}

#[tokio::test]
async fn a_flipped_bit_in_a_snapshot_gives_a_shorter_hit_and_the_same_bits() {
    let flags = format!("{INTERVAL} --kv-canary none");
    let ((server, faults), cold) = tokio::join!(Faults::worker(MODEL, &flags), worker(MODEL, ""));
    let body = sampled(&prompt(1, 300), 1);
    server.generate(&body).await;
    // The snapshots are after 128, 256 and 288 tokens.
    faults.inject(0, "flip L1 0 2");
    for hit in [256, 288] {
        assert_eq!(served(&ask(&server, &cold, &body).await), [hit, 0, 0, 0]);
    }
    assert_eq!(server.metric("decode", "baton_damaged_pages_total").await, 1);
    assert_eq!(server.ask("/verify", &json!({})).await["sound"], true);
}

/// The snapshots in an L3 folder, which are several times as large as its other objects.
fn stored_snapshots(store: &Path) -> BTreeSet<PathBuf> {
    let paths = std::fs::read_dir(store.join("baton-pages")).unwrap().map(|entry| entry.unwrap().path());
    let is_large = |path: &PathBuf| path.metadata().is_ok_and(|file| file.len() > 32 << 10);
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "kv")).filter(is_large).collect()
}

#[tokio::test]
async fn a_snapshot_that_is_missing_or_damaged_in_l3_gives_a_shorter_hit_and_the_same_bits() {
    let (store, document) = (tempfile::tempdir().unwrap(), prompt(1, 300));
    let l3 = format!("--hicache-storage '{}' --hicache-storage-prefetch-policy wait_complete", store.path().display());
    let flags = format!("{INTERVAL} {l3}");
    let (first, second, third, cold) =
        tokio::join!(worker(MODEL, &flags), worker(MODEL, &flags), worker(MODEL, &flags), worker(MODEL, ""));
    let stored = async |tokens: usize, hit| {
        let body = sampled(&document[..tokens], 1);
        first.generate(&body).await;
        eventually("L3 has the prompt", async || held(&second, &body).await[2] == hit).await;
        stored_snapshots(store.path())
    };
    let at_128 = stored(140, 128).await;
    let to_256 = stored(270, 256).await;
    let to_288 = stored(300, 288).await;
    assert_eq!([&at_128, &to_256, &to_288].map(BTreeSet::len), [1, 2, 3]);

    drop(first);
    to_288.difference(&to_256).for_each(|path| std::fs::remove_file(path).unwrap());
    assert_eq!(served(&ask(&second, &cold, &sampled(&document, 4)).await), [0, 0, 256, 0]);
    let damaged = at_128.first().unwrap();
    let mut bytes = std::fs::read(damaged).unwrap();
    bytes[20 << 10] ^= 1;
    std::fs::write(damaged, bytes).unwrap();
    assert_eq!(served(&ask(&third, &cold, &sampled(&document[..140], 4)).await), [0; 4]);
    assert_eq!(third.metric("decode", "baton_short_restores_total").await, 1);
}

#[tokio::test]
async fn grammars_and_overlapped_steps_keep_their_bits_in_any_pool_that_is_full_of_nan() {
    let request = |seed: u32| {
        let params = if seed.is_multiple_of(2) { json!({"regex": "[a-f]{20}-[0-9]{20}"}) } else { json!({}) };
        with(sampled(&prompt(seed % 3, 20 + 9 * seed as usize), 40), json!({"sampling_params": params}))
    };
    let requests: Vec<Value> = (0..6).map(request).collect();
    let references = batched_references(&*worker(MODEL, "").await, &requests).await;
    for (pool, states) in [("--mamba-full-memory-ratio 0", 4), ("", 16)] {
        let (server, faults) =
            Faults::worker(MODEL, &format!("--steps-in-flight 2 --max-total-tokens 256 {pool}")).await;
        faults.inject(0, "nan");
        expect_bits(&server, &requests, &references, pool).await;
        assert_eq!(server.workers().await[0]["snapshot_pages"]["total"], states);
        server.assert_clean().await;
    }
}
