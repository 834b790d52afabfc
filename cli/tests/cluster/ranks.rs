//! No split changes a bit: across a hand-off, from any tier, from a peer, or in any batch.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::harness::{Process, bits, fixture, prompt, sampled, with};
use crate::hints_rig::{TestNamespace, control, hinted, served};
use crate::ranks_rig::{Faults, GEMMA, LLAMA, end_of, expect_bits, pids, references, requests, worker};

/// Checks a hand-off for each of `splits`, a pair of prefill's flags and decode's.
async fn check_handoffs(model: &str, clients: u32, splits: &[(&str, &str)]) {
    let mut requests = requests(clients);
    requests[0] = with(sampled(&prompt(7, 200), 6), json!({"logprob_start_len": 0}));
    let references = references(model, &requests).await;
    for (prefill, decode) in splits {
        let flags = format!("--disaggregation-min-tokens 1 --prefill-args '{prefill}' --decode-args '{decode}'");
        let cluster = Process::serving("up", &fixture(model), &flags).await;
        let replies = expect_bits(&cluster, &requests, &references, &flags).await;
        for meta in replies.iter().map(|reply| &reply["meta_info"]) {
            assert!(meta["handoff_fallback"].is_null(), "{flags}: {}", meta["handoff_fallback"]);
        }
        assert_eq!(replies[0]["meta_info"]["transferred_tokens"], 199, "{flags}");
        cluster.assert_clean().await;
    }
}

#[tokio::test]
async fn unequal_splits_hand_off_to_32_clients_with_the_same_bits() {
    check_handoffs(LLAMA, 32, &[("--tp-size 3", ""), ("", "--tp-size 3"), ("--pp-size 2", "")]).await;
}

#[tokio::test]
async fn any_split_hands_off_to_any_other_with_the_same_bits() {
    let splits = [
        ("--tp-size 4", "--pp-size 3"),
        ("--pp-size 3 --chunked-prefill-size 24", "--tp-size 2 --pp-size 2 --steps-in-flight 3"),
        ("--tp-size 5 --transport quic", "--tp-size 2 --transport quic"),
    ];
    check_handoffs(LLAMA, 8, &splits).await;
}

#[tokio::test]
async fn replicated_heads_and_groups_with_no_layers_hand_off_with_the_same_bits() {
    check_handoffs(GEMMA, 8, &[("--tp-size 3", "--tp-size 2 --pp-size 2"), ("--pp-size 3", "--tp-size 2")]).await;
    check_handoffs("tiny-mistral-swa", 8, &[("--tp-size 3", "--pp-size 2")]).await;
}

#[tokio::test]
async fn status_lists_every_rank_and_metrics_count_what_all_of_them_pull() {
    let mut pulled = Vec::new();
    for (flags, ranks) in [("", 1), ("--decode-args '--tp-size 2 --pp-size 2'", 4)] {
        let cluster = Process::up(flags).await;
        cluster.generate(&sampled(&prompt(1, 100), 2)).await;
        pulled.push(cluster.metric("decode", "baton_handoff_bytes_total").await);
        let mut pids = pids(&cluster.worker_api("decode").await).await;
        assert_eq!(cluster.workers().await[1]["pid"], pids[0]);
        pids.dedup();
        assert_eq!(pids.len(), ranks);
    }
    assert!(pulled[0] > 0 && pulled[1] == pulled[0], "{pulled:?}");
}

fn storage(folder: &Path) -> String {
    format!("--hicache-storage '{}' --hicache-storage-prefetch-policy wait_complete", folder.display())
}

/// Fills the store, and stops the worker, which must leave no rank and no write behind.
async fn store(model: &str, flags: &str, request: &Value) -> Value {
    let mut writer = worker(model, flags).await;
    let (reply, pids) = (writer.generate(request).await, pids(&writer).await);
    writer.assert_clean().await;
    // The leader is signalled last, or it may end the others before they are signalled.
    pids.iter().rev().for_each(|&pid| Process::signal(pid, libc::SIGTERM));
    let (is_success, log) = end_of(&mut writer, &pids).await;
    assert!(is_success && !log.contains("ERROR"), "{log}");
    bits(&reply)
}

#[tokio::test]
async fn pages_stored_under_one_split_are_restored_under_another() {
    let request = sampled(&prompt(1, 200), 4);
    for (model, written, read) in [
        (LLAMA, "--tp-size 3", ["", "--tp-size 2 --pp-size 2"]),
        (LLAMA, "", ["--tp-size 4", "--pp-size 3"]),
        (GEMMA, "--tp-size 2 --pp-size 2", ["", "--pp-size 3"]),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let cold = store(model, &format!("{written} {}", storage(folder.path())), &request).await;
        for flags in read {
            let reader = worker(model, &format!("{flags} {}", storage(folder.path()))).await;
            let reply = reader.generate(&request).await;
            assert_eq!((served(&reply), bits(&reply)), ([0, 0, 192, 0], cold.clone()), "`{written}` to `{flags}`");
            reader.assert_clean().await;
        }
    }
}

/// The objects that rank 1 of 3 has written, one for each page.
fn middle_ranks_objects(folder: &Path) -> Vec<PathBuf> {
    let pages = std::fs::read_dir(folder.join("baton-pages")).unwrap();
    pages.map(|page| page.unwrap().path().join("l0-4h2-3.kv")).filter(|object| object.exists()).collect()
}

#[tokio::test]
async fn when_one_rank_loses_its_stored_pages_all_restore_the_same_shorter_prefix() {
    let (folder, document) = (tempfile::tempdir().unwrap(), prompt(1, 200));
    let flags = format!("--tp-size 3 {}", storage(folder.path()));
    store(LLAMA, &flags, &sampled(&document[..81], 1)).await;
    let first_five = middle_ranks_objects(folder.path());
    let request = sampled(&document, 4);
    let cold = store(LLAMA, &flags, &request).await;
    let mut rest = middle_ranks_objects(folder.path());
    rest.retain(|object| !first_five.contains(object));
    assert_eq!((first_five.len(), rest.len()), (5, 7));
    // Every rank's lookup sees that an object is gone. Only its own rank sees that one is damaged, when it loads it.
    let harms: [fn(&PathBuf); 2] =
        [|object| std::fs::write(object, "damaged").unwrap(), |object| _ = std::fs::remove_file(object)];
    for harm in harms {
        rest.iter().for_each(harm);
        let (worker, faults) = Faults::worker(LLAMA, &flags).await;
        faults.inject(2, "pause 50 2");
        let reply = worker.generate(&request).await;
        assert_eq!((served(&reply), bits(&reply)), ([0, 0, 80, 0], cold.clone()));
        worker.assert_clean().await;
    }
}

#[tokio::test]
async fn a_salted_hint_restores_only_its_tenants_pages_under_any_split_and_with_a_window() {
    let both = "--tp-size 2 --pp-size 2";
    for (model, holder, fresh) in [(LLAMA, both, both), (GEMMA, "", ""), (GEMMA, both, "--tp-size 2")] {
        let (holder, fresh) = (worker(model, holder).await, worker(model, fresh).await);
        let (owner, document, peer) = (TestNamespace("tenant-A", ""), prompt(1, 200), control(&holder).await);
        let cold = bits(&holder.generate(&owner.body(&document)).await);
        for (space, restored) in [(TestNamespace("tenant-B", ""), 0), (TestNamespace::NONE, 0), (owner, 192)] {
            let ids = [owner.default_ids(&document), space.default_ids(&document)].concat();
            let reply = fresh.generate(&hinted(&space.body(&document), &peer, &ids)).await;
            assert_eq!((served(&reply), bits(&reply)), ([0, 0, 0, restored], cold.clone()), "{model}, {space:?}");
            assert_eq!(fresh.metric("decode", "baton_handoff_bytes_total").await > 0, restored > 0);
        }
        holder.assert_clean().await;
        fresh.assert_clean().await;
    }
}

#[tokio::test]
async fn forty_prompts_keep_their_bits_cold_from_each_tier_at_any_chunk_size_and_beside_a_long_prefill() {
    let requests: Vec<Value> = (0..40).map(|at| sampled(&prompt(at, 20 + at as usize), 3)).collect();
    let references = references(LLAMA, &requests).await;
    let (folder, long) = (tempfile::tempdir().unwrap(), sampled(&prompt(99, 1020), 1));
    let tiers = format!("--max-total-tokens 2560 --hicache-ratio 4 {}", storage(folder.path()));
    let split = worker(LLAMA, &format!("--tp-size 2 --pp-size 2 --chunked-prefill-size 37 {tiers}")).await;
    let all_from = async |worker: &Process, tier: Option<usize>| {
        let replies = expect_bits(worker, &requests, &references, &format!("from tier {tier:?}")).await;
        for hits in replies.iter().map(served) {
            assert_eq!(hits.iter().position(|&tokens| tokens > 0), tier, "{hits:?}");
        }
        worker.assert_clean().await;
    };
    all_from(&split, None).await;
    all_from(&split, Some(0)).await;
    // Short prompts fill L1 for far less arithmetic than one long one.
    split
        .generate(&with(sampled(&[], 1), json!({"input_ids": Vec::from_iter((50..90).map(|at| prompt(at, 64)))})))
        .await;
    split.assert_clean().await;
    all_from(&split, Some(1)).await;
    split.flush().await;
    all_from(&split, Some(2)).await;
    let chunked = worker(LLAMA, "--pp-size 2 --chunked-prefill-size 100").await;
    tokio::join!(chunked.generate(&long), expect_bits(&chunked, &requests, &references, "beside a long prefill"));
}

#[tokio::test]
async fn nan_in_free_and_scratch_pages_reaches_no_batch_of_any_size() {
    // The long one slides its window, so that the scratch page is in its table.
    let prompts: Vec<Vec<u32>> =
        (0..33).map(|at| prompt(at, if at == 0 { 100 } else { 1 + at as usize % 19 })).collect();
    let requests: Vec<Value> = prompts.iter().map(|prompt| sampled(prompt, 4)).collect();
    for (model, flags, ranks) in [(LLAMA, "", 1), (GEMMA, "--tp-size 2", 2)] {
        let references = references(model, &requests).await;
        let (worker, faults) = Faults::worker(model, &format!("{flags} --max-total-tokens 2048")).await;
        (0..ranks).for_each(|rank| faults.inject(rank, "nan"));
        for size in [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33] {
            let replies = worker.generate(&with(sampled(&[], 4), json!({"input_ids": prompts[..size]}))).await;
            let replies: Vec<Value> = replies.as_array().unwrap().iter().map(bits).collect();
            assert!(replies == references[..size], "{model}, in a batch of {size}");
            worker.flush().await;
        }
        worker.assert_logged("injected fault: nan", ranks).await;
    }
}
