//! A prompt that goes on from the middle of another's page has the bits that it has when computed whole.

use serde_json::Value;

use crate::harness::{Process, bits, prompt, sampled};
use crate::hints_rig::{served, until_held};

const SHARED: usize = 27;
/// L1 holds one request.
const FLAGS: &str = "--enable-partial-page-reuse --page-size 16 --max-total-tokens 64";

/// Its prompt goes on in its own way after [`SHARED`] tokens.
fn fork(way: u32) -> Value {
    sampled(&[prompt(0, SHARED), vec![10 + way; 9]].concat(), 3)
}

/// Takes the page from L1, L2 and L3, and from a prefill worker's L1. `mode` is given to every worker.
pub async fn assert_forks_have_cold_bits(mode: &str) {
    let cold = bits(&Process::worker("decode", mode).await.generate(&fork(1)).await);
    let folder = tempfile::tempdir().unwrap();
    let waits = "--hicache-storage-prefetch-policy wait_complete";
    let storage = format!("--hicache-ratio 0 {waits} --hicache-storage {}", folder.path().display());
    for (tier, flags) in ["", "--hicache-ratio 4", &storage].into_iter().enumerate() {
        let worker = Process::worker("decode", &format!("{mode} {FLAGS} {flags}")).await;
        let in_tier = |tokens| std::array::from_fn(|at| if at == tier { tokens } else { 0 });
        worker.generate(&fork(0)).await;
        if tier > 0 {
            worker.generate(&sampled(&prompt(1, 63), 1)).await;
        }
        until_held(&worker, &fork(0), in_tier(32)).await;
        let reply = worker.generate(&fork(1)).await;
        assert_eq!((&served(&reply)[..3], &bits(&reply)), (&in_tier(SHARED as u64)[..], &cold), "{flags}");
        worker.assert_clean().await;
        assert_eq!(worker.metric("decode", "baton_partial_page_tokens_total").await, 11);
    }
    let cluster = Process::up(&format!("{mode} {FLAGS} --disaggregation-min-tokens 1")).await;
    cluster.generate(&fork(0)).await;
    let reply = cluster.generate(&fork(1)).await;
    assert_eq!((served(&reply), bits(&reply)), ([SHARED as u64, 0, 0, 0], cold));
    assert_eq!(reply["meta_info"]["transferred_tokens"], 35 - 16);
}

#[tokio::test]
async fn a_fork_has_its_cold_bits_from_every_tier_and_across_a_handoff() {
    for split in ["", "--tp-size 2 --pp-size 2"] {
        assert_forks_have_cold_bits(split).await;
    }
}
