//! A hint restores a long prompt of GLM-5.3-Flash's architecture, with its latents, its indexer's keys and its KDA state.

use serde_json::json;

use crate::harness::{Api, Process, bits, copy_of, prompt, read_json, sampled, with};
use crate::hints_rig::{TestNamespace, control, hinted, served};

async fn pulled_bytes(worker: &Api) -> u64 {
    worker.metric("decode", "baton_handoff_bytes_total").await
}

#[tokio::test]
async fn a_fresh_replica_restores_8192_tokens_from_a_tp_4_peer_and_another_tenant_none() {
    let folder = copy_of("tiny-glm5_next");
    let (path, longer) = (folder.path().join("config.json"), json!({"text_config": {"max_position_embeddings": 8448}}));
    std::fs::write(&path, with(read_json(&path), longer).to_string()).unwrap();

    let start = async |split: &str| {
        Process::serving("decode", folder.path(), &format!("{split} --max-total-tokens 32768")).await
    };
    let (holder, replica, staged) = tokio::join!(start("--tp-size 4"), start("--tp-size 4"), start("--pp-size 2"));
    let (document, peer) = (prompt(1, 8193), control(&holder).await);
    let body = |salt: &str| with(sampled(&document, 64), json!({"cache_salt": salt}));
    for salt in ["tenant-A", "租户-é-🦀"] {
        let (cold, ids) = (holder.generate(&body(salt)).await, TestNamespace(salt, "").default_ids(&document));
        assert_eq!(served(&cold), [0; 4]);
        if salt.is_ascii() {
            let other = staged.generate(&hinted(&body("tenant-B"), &peer, &ids)).await;
            assert_eq!((served(&other), pulled_bytes(&staged).await), ([0; 4], 0));
            assert!(bits(&other) == bits(&cold));
        }
        for fresh in [&replica, &staged] {
            let reply = fresh.generate(&hinted(&body(salt), &peer, &ids)).await;
            assert_eq!(served(&reply), [0, 0, 0, 8192], "{salt}");
            assert!(bits(&reply) == bits(&cold), "{salt}");
        }
    }
    for worker in [&holder, &replica, &staged] {
        worker.assert_clean().await;
    }
}
