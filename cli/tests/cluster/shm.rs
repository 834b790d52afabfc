//! Pages between CPU workers of one host. `ci/two-hosts` has workers that cannot reach each other's memory.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;

use serde_json::Value;

use crate::harness::{Api, Process, bits, eventually, fixture, prompt, sampled, server};
use crate::hints_rig::{SMALL_L1, TestNamespace, control, hinted, push_out_of_l1, served, until_held};
use crate::ranks_rig::{GEMMA, LLAMA};
use crate::transfer_rig::{by, transferred};

pub const TOKENS: u64 = 70;

pub fn request(seed: u32) -> Value {
    sampled(&prompt(seed, TOKENS as usize), 3)
}

/// Has `decode` take a prompt from `prefill`, and gives the tokens that it got. The bits must be those that it computes alone.
pub async fn hand_off(prefill: &Process, decode: &Process, seed: u32) -> u64 {
    let reply = decode.generate(&by(prefill, request(seed)).await).await;
    decode.assert_clean().await;
    decode.flush().await;
    let alone = decode.generate(&request(seed)).await;
    assert_eq!((transferred(&alone), served(&alone), bits(&alone)), (0, [0; 4], bits(&reply)));
    transferred(&reply)
}

/// Each transport and outcome that a worker has counted a read under.
pub async fn reads(worker: &Api) -> Vec<String> {
    let metrics = worker.get("/metrics").await.1;
    let counts =
        metrics.lines().filter(|line| line.starts_with("baton_transfer_reads_total{") && !line.ends_with(" 0"));
    let mut kinds: Vec<_> = counts.map(|line| Vec::from_iter(line.split('"').skip(1).step_by(2)).join(" ")).collect();
    kinds.sort();
    kinds
}

/// The KV pools that a worker has open, its own included.
fn open_pools(worker: &Process) -> usize {
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", worker.pid())).unwrap().flatten().map(|it| it.path());
    let pools = descriptors.filter(|it| it.read_link().is_ok_and(|file| file.to_string_lossy().contains("baton-kv")));
    HashSet::<u64>::from_iter(pools.filter_map(|pool| Some(pool.metadata().ok()?.ino()))).len()
}

#[tokio::test]
async fn auto_takes_it_for_handoffs_and_for_fetches_from_l1_and_l2_and_a_damaged_tile_is_caught() {
    let (faults, flags) = (tempfile::tempdir().unwrap(), format!("{SMALL_L1} --kv-canary none"));
    let mut holder = server("decode", &fixture(LLAMA), &flags);
    let (prefill, holder, decode) = tokio::join!(
        Process::worker("prefill", ""),
        Process::start(holder.env("BATON_FAULTS", faults.path())),
        Process::worker("decode", ""),
    );
    assert_eq!(hand_off(&prefill, &decode, 1).await, TOKENS - 1);

    let document = prompt(2, TOKENS as usize);
    let (body, ids) = (TestNamespace::NONE.body(&document), TestNamespace::NONE.default_ids(&document));
    let (cold, hinted) = (bits(&holder.generate(&body).await), hinted(&body, &control(&holder).await, &ids));
    let fetch = async || {
        decode.assert_clean().await;
        decode.flush().await;
        let reply = decode.generate(&hinted).await;
        assert_eq!(bits(&reply), cold);
        served(&reply)
    };
    assert_eq!(fetch().await, [0, 0, 0, 64]);
    push_out_of_l1(&holder).await;
    until_held(&holder, &body, [0, 64, 0]).await;
    assert_eq!((fetch().await, reads(&decode).await), ([0, 0, 0, 64], vec!["shm ok".into()]));

    holder.assert_clean().await;
    holder.flush().await;
    holder.generate(&body).await;
    holder.assert_clean().await;
    // The fault takes effect at the order that grants the page.
    std::fs::write(faults.path().join("0"), "flip L1 2 1").unwrap();
    assert_eq!((fetch().await, reads(&decode).await), ([0; 4], vec!["shm damaged".into(), "shm ok".into()]));
    holder.wait_for_log("fails its checksum").await;
}

#[tokio::test]
async fn a_killed_prefill_worker_is_a_miss_and_its_pool_is_freed() {
    let start = async |role| Process::worker(role, "--transport shm").await;
    let (prefill, decode) = tokio::join!(start("prefill"), start("decode"));
    assert_eq!((hand_off(&prefill, &decode, 1).await, open_pools(&decode)), (TOKENS - 1, 2));
    let orphan = by(&prefill, request(2)).await;
    drop(prefill);
    eventually("the pool is closed", async || open_pools(&decode) == 1).await;
    let (prefill, missed) = tokio::join!(start("prefill"), decode.generate(&orphan));
    decode.flush().await;
    let reply = decode.generate(&by(&prefill, request(2)).await).await;
    assert_eq!((transferred(&missed), transferred(&reply), bits(&reply)), (0, TOKENS - 1, bits(&missed)));
}

#[tokio::test]
async fn workers_that_are_split_differently_read_each_others_ranks() {
    // Gemma has two cache groups and one KV head. Mistral's first group has no layers.
    for (model, splits) in [(LLAMA, ["tp", "pp"]), (GEMMA, ["pp", "tp"]), ("tiny-mistral-swa", ["pp", "tp"])] {
        let start = async |role, split| Process::serving(role, &fixture(model), &format!("--{split}-size 2")).await;
        let (prefill, decode) = tokio::join!(start("prefill", splits[0]), start("decode", splits[1]));
        assert_eq!(hand_off(&prefill, &decode, 1).await, TOKENS - 1, "{model}");
        assert_eq!(reads(&decode).await, ["shm ok"], "{model}");
    }
}
