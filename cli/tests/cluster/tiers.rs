//! L2 gives back the bits that were computed, under every policy, and the counters say that it did.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::harness::{Process, bits, prompt, sampled};
use crate::hints_rig::{SMALL_L1, held, push_out_of_l1, served, until_held};

#[tokio::test]
async fn a_prompt_comes_back_from_l2_with_the_same_bits_under_each_write_policy() {
    let body = sampled(&prompt(1, 300), 8);
    for (policy, uses) in [("write_through", 1), ("write_through_selective", 2), ("write_back", 1)] {
        let worker = Process::worker("decode", &format!("{SMALL_L1} --hicache-write-policy {policy}")).await;
        let cold = worker.generate(&body).await;
        for _ in 1..uses {
            worker.assert_clean().await;
            assert_eq!(held(&worker, &body).await, [288, 0, 0], "{policy}");
            worker.generate(&body).await;
        }
        push_out_of_l1(&worker).await;
        until_held(&worker, &body, [0, 288, 0]).await;
        let computed = worker.metric("decode", "baton_computed_tokens_total").await;
        let reply = worker.generate(&body).await;
        assert_eq!((served(&reply), bits(&reply)), ([0, 288, 0, 0], bits(&cold)), "{policy}");
        worker.assert_clean().await;
        assert_eq!(worker.metric("decode", "baton_host_hit_tokens_total").await, 288);
        assert_eq!(worker.metric("decode", "baton_computed_tokens_total").await, computed + 12 + 7);
        assert_eq!(worker.workers().await[0]["host_pages"]["total"], 256);
    }
}

#[tokio::test]
async fn decode_pulls_only_what_its_l2_lacks_and_prefill_computes_only_what_its_own_does() {
    let cluster = Process::up(SMALL_L1).await;
    let (prefill, decode) = (cluster.worker_api("prefill").await, cluster.worker_api("decode").await);
    let body = sampled(&prompt(1, 600), 8);
    let cold = Process::worker("decode", "").await.generate(&body).await;
    for (worker, tokens) in [(&decode, 160), (&prefill, 400)] {
        worker.generate(&sampled(&prompt(1, tokens + 1), 1)).await;
        push_out_of_l1(worker).await;
        until_held(worker, &body, [0, tokens as u64, 0]).await;
    }
    let computed = cluster.metric("prefill", "baton_computed_tokens_total").await;
    let reply = cluster.generate(&body).await;
    assert_eq!((served(&reply), bits(&reply)), ([0, 400, 0, 0], bits(&cold)));
    assert_eq!(reply["meta_info"]["transferred_tokens"], 599 - 160);
    cluster.assert_clean().await;
    assert_eq!(cluster.metric("prefill", "baton_computed_tokens_total").await, computed + 199);
}

#[tokio::test]
async fn no_order_or_eviction_policy_changes_a_bit_while_both_tiers_churn() {
    let document = |at: u32| [prompt(at % 5, 150), prompt(100 + at, 20)].concat();
    let bodies: Vec<Value> = (0..20).map(|at| sampled(&document(at), 12)).collect();
    let ask = async |worker: &Process| -> Vec<Value> {
        join_all(bodies.iter().map(|body| worker.generate(body))).await.iter().map(bits).collect()
    };
    let reference = ask(&Process::worker("decode", "").await).await;
    for flags in [
        "--schedule-policy lpm --hicache-write-policy write_back",
        "--radix-eviction-policy lfu --disable-waiting-prefix-refresh",
        "--radix-eviction-policy slru",
    ] {
        let cluster = Process::up(&format!("--max-total-tokens 400 --hicache-ratio 3 {flags}")).await;
        for _ in 0..2 {
            assert_eq!(json!(ask(&cluster).await), json!(reference), "{flags}");
        }
        cluster.assert_clean().await;
        assert!(cluster.metric("decode", "baton_host_hit_tokens_total").await > 0, "{flags}");
    }
}
