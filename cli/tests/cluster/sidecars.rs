//! Latents, indexer keys and recurrent states go wherever pages go. `storage` has them in L3, and `rdma` over verbs.

use std::collections::BTreeMap;

use baton_models::Architecture;
use serde_json::json;
use tempfile::TempDir;

use crate::harness::{Api, Process, bits, copy_of, eventually, fixture, prompt, read_json, sampled, with};
use crate::hints_rig::{TestNamespace, control, hinted, served};
use crate::rdma::{assert_hands_off, transports_used};
use crate::routing::per_worker;

/// GLM-5.3-Flash's architecture, which has all three.
const MODEL: &str = "tiny-glm5_next";
pub const FEWEST_STATES: &str = "--max-total-tokens 512 --mamba-full-memory-ratio 0";

/// A copy of the tiny checkpoint `name`, with `changes` to the config of its text model.
fn reconfigured(name: &str, changes: serde_json::Value) -> TempDir {
    let folder = copy_of(name);
    let path = folder.path().join("config.json");
    std::fs::write(&path, with(read_json(&path), json!({"text_config": changes})).to_string()).unwrap();
    folder
}

/// A narrow model with the cache of Qwen3-Next-80B: a state of about 80 MB, and 0.4 MB of K and V in a page.
pub fn model_with_large_state() -> TempDir {
    let sizes = json!({
        "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 48, "layer_types": null,
        "num_attention_heads": 2, "head_dim": 256, "linear_num_key_heads": 1, "linear_num_value_heads": 32,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    });
    let folder = reconfigured("tiny-qwen3_5", sizes);
    let architecture = Architecture::read(baton_checkpoint::read_config(folder.path()).unwrap()).unwrap();
    assert!(architecture.whole().cache_bytes(16, 16).bounded > 75 << 20);

    let (mut header, mut end) = (serde_json::Map::new(), 0);
    for (name, shape) in BTreeMap::from_iter(architecture.whole().tensors()) {
        let start = end;
        end += 2 * shape.iter().product::<usize>();
        header.insert(name.into(), json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}));
    }
    // Values of either sign, from 1/8 to 1/4, with a period that no size is a multiple of.
    let period = Vec::from_iter(prompt(0, 10_007).iter().flat_map(|&id| [id as u8 & 0x7f, 0x3e | id as u8 & 0x80]));
    let (header, values) = (serde_json::to_vec(&header).unwrap(), period.repeat(end.div_ceil(period.len())));
    let file = [&(header.len() as u64).to_le_bytes()[..], &header, &values[..end]].concat();
    std::fs::write(folder.path().join("model.safetensors"), file).unwrap();
    folder
}

async fn pulled_bytes(worker: &Api) -> u64 {
    worker.metric("decode", "baton_handoff_bytes_total").await
}

/// A hand-off and a fetch by hint, between a prefill and a decode worker with these `splits`.
pub async fn assert_sidecars_move_over(transport: &str, splits: [&str; 2]) {
    let start = async |role, split| {
        Process::serving(role, &fixture(MODEL), &format!("--max-total-tokens 512 --transport {transport} {split}"))
            .await
    };
    let (prefill, decode) = tokio::join!(start("prefill", splits[0]), start("decode", splits[1]));
    assert_hands_off(&prefill, &decode, 1).await;

    let (body, ids) = (sampled(&prompt(1, 40), 8), TestNamespace::NONE.default_ids(&prompt(1, 40)));
    let unified = decode.generate(&body).await;
    decode.flush().await;
    let fetched = decode.generate(&hinted(&body, &control(&prefill).await, &ids)).await;
    assert_eq!((served(&fetched), bits(&fetched)), ([0, 0, 0, 32], bits(&unified)));
    assert_eq!(transports_used(&decode).await, [transport]);
}

#[tokio::test]
async fn sidecar_state_goes_with_its_pages_over_shared_memory_tcp_and_quic_between_unequal_splits() {
    assert_sidecars_move_over("shm", ["--tp-size 2 --pp-size 2", "--tp-size 2"]).await;
    assert_sidecars_move_over("tcp", ["--pp-size 2", "--tp-size 2"]).await;
    assert_sidecars_move_over("quic", ["--tp-size 2", "--pp-size 2"]).await;
}

#[tokio::test]
async fn a_state_of_a_published_size_is_handed_off_over_shared_memory_tcp_and_quic() {
    let model = model_with_large_state();
    for transport in ["auto", "tcp", "quic"] {
        let flags = format!("{FEWEST_STATES} --transport {transport}");
        let start = async |role| Process::serving(role, model.path(), &flags).await;
        let (prefill, decode) = tokio::join!(start("prefill"), start("decode"));
        assert_hands_off(&prefill, &decode, 1).await;
        assert!(pulled_bytes(&decode).await > 75 << 20, "{transport}");
    }
}

#[tokio::test]
async fn a_fresh_replica_restores_8192_tokens_from_a_tp_4_peer_by_the_routers_hint_and_another_tenant_none() {
    let model = reconfigured(MODEL, json!({"max_position_embeddings": 8448}));
    let start = async |split: &str, pool: usize| {
        Process::serving("decode", model.path(), &format!("{split} --max-total-tokens {pool}")).await
    };
    // The holder has no room for a long answer, so a router sends that elsewhere.
    let (holder, replica, staged) =
        tokio::join!(start("--tp-size 4", 8208), start("--tp-size 4", 32768), start("--pp-size 2", 32768));
    let (document, peer) = (prompt(1, 8193), control(&holder).await);
    let body = |salt: &str, tokens| with(sampled(&document, tokens), json!({"cache_salt": salt}));
    let mut cold = None;
    for salt in ["tenant-A", "租户-é-🦀"] {
        holder.flush().await;
        assert_eq!(served(&holder.generate(&body(salt, 1)).await), [0; 4]);
        holder.assert_clean().await;
        let states = holder.workers().await[0]["snapshot_pages"]["cached"].as_u64().unwrap();
        for fresh in [&replica, &staged] {
            let router = Process::router(&[], &[&holder, fresh]).await;
            for (name, count) in [("indexed_pages", 512), ("indexed_states", states)] {
                eventually(&format!("{name} is {count}"), async || per_worker(&router, name).await[0] == count).await;
            }
            if cold.is_none() {
                // These are the ids that the router puts in the owner's hint.
                let ids = TestNamespace(salt, "").dynamo_ids(&document);
                let other = router.generate(&hinted(&body("tenant-B", 64), &peer, &ids)).await;
                assert_eq!((served(&other), pulled_bytes(fresh).await), ([0; 4], 0));
                cold = Some(bits(&other));
            }
            let reply = router.generate(&body(salt, 64)).await;
            assert_eq!(served(&reply), [0, 0, 0, 8192], "{salt}");
            assert!(Some(bits(&reply)) == cold, "{salt}");
            router.assert_clean().await;
        }
    }
}
