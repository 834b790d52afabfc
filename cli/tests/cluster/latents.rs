//! Latents, an indexer's keys and its selections, among ranks and tiers.

use baton_models::Model;
use serde_json::json;

use crate::gpu::gpu;
use crate::harness::{Process, bits, eventually, fixture, prompt, sampled, with};
use crate::hints_rig::held;
use crate::storage_rig::{Kind, Store, counter, until_counted};

const PAGES: u64 = 6;

/// The bytes of one page in each cache group of a lone rank.
fn page_bytes(name: &str) -> Vec<u64> {
    let specs = Model::open(&fixture(name)).unwrap().architecture().whole().cache_specs(16);
    specs.iter().map(|spec| spec.layout.page_bytes() as u64).collect()
}

#[tokio::test]
async fn two_tp_ranks_leave_in_l3_exactly_the_objects_of_one_rank() {
    let body = with(sampled(&prompt(0, 16 * PAGES as usize + 4), 2), json!({"cache_salt": "latents"}));
    let objects = async |flags: &str| {
        let store = Store::new(Kind::Folder).unwrap();
        let flags = format!("--hicache-storage '{}' {flags}", store.address());
        let mut worker = Process::serving("decode", &fixture("tiny-deepseek_v32"), &flags).await;
        worker.generate(&body).await;
        eventually("L3 has the prompt", async || held(&worker, &body).await[2] == 16 * PAGES).await;
        until_counted(&worker, "pages_written", 2 * PAGES).await;
        assert_eq!(counter(&worker, "pages_written").await, 2 * PAGES, "a page was written twice");
        // Every rank finishes its writes before it exits.
        Process::signal(worker.pid(), libc::SIGTERM);
        assert!(worker.wait().success());
        let named = |path: std::path::PathBuf| (path.file_name().unwrap().to_owned(), std::fs::read(&path).unwrap());
        let mut objects: Vec<_> = store.files().into_iter().map(named).collect();
        objects.sort();
        objects
    };
    let (one, two) = (objects("").await, objects("--tp-size 2").await);
    assert_eq!(one.len() as u64, 2 * PAGES, "each page has an object of latents and one of indexer keys");
    assert!(one == two, "{} objects of one rank, and {} of two", one.len(), two.len());
}

#[tokio::test]
async fn a_hand_off_from_two_tp_ranks_moves_a_page_once_for_each_rank_that_reads_it() {
    let (name, body) = ("tiny-deepseek_v32", sampled(&prompt(1, 16 * PAGES as usize - 4), 4));
    let expected = bits(&Process::serving("decode", &fixture(name), "").await.generate(&body).await);
    for readers in [1, 2] {
        let flags =
            format!("--disaggregation-min-tokens 1 --prefill-args '--tp-size 2' --decode-args '--tp-size {readers}'");
        let cluster = Process::serving("up", &fixture(name), &flags).await;
        assert_eq!(bits(&cluster.generate(&body).await), expected);
        let moved = cluster.metric("decode", "baton_handoff_bytes_total").await;
        assert_eq!(moved, readers * PAGES * page_bytes(name).iter().sum::<u64>(), "{readers} readers");
    }
}

/// The model's second layer has no indexer, so the middle stage of three holds none of its keys.
#[tokio::test]
async fn a_stage_that_reuses_the_selection_of_the_one_before_gives_the_bits_of_a_lone_rank() {
    let on_gpus = gpu("a reused selection on CUDA").filter(|_| baton_kernels::cuda::gpu_count() >= 3).map(|_| {
        ("--device cuda --enable-deterministic-inference --max-total-tokens 1024 --chunked-prefill-size 64", "")
    });
    // It is longer than a selection.
    let (model, body) = (fixture("tiny-glm_moe_dsa"), sampled(&prompt(2, 80), 4));
    for (device, tp) in [("", "--tp-size 3")].into_iter().chain(on_gpus) {
        let ask = async |split: &str| {
            bits(&Process::serving("decode", &model, &format!("{device} {split}")).await.generate(&body).await)
        };
        assert_eq!(ask(&format!("--pp-size 3 {tp}")).await, ask("").await, "{device}");
    }
}
