//! Models with sliding windows hold, cache and move only the window pages that they need.

use futures_util::future::join_all;
use serde_json::json;

use crate::harness::{Process, bits, fixture, prompt, sampled};
use crate::hints_rig::{TestNamespace, control, held, hinted, served, until_held};

/// Both have a window of 40 tokens, which is 3 pages before a token's own. With chunks of one page, a sequence may come to
/// hold 9 window pages, and this is all that the pool has.
const MODELS: [&str; 2] = ["tiny-gemma3", "tiny-mistral-swa"];
const TIGHT: &str = "--max-total-tokens 1024 --swa-full-tokens-ratio 0.01 --chunked-prefill-size 16";

#[tokio::test]
async fn ten_windows_fit_in_the_pages_of_two_and_a_repeat_hits_with_the_same_bits() {
    for model in MODELS {
        let roomy = Process::serving("decode", &fixture(model), "").await;
        let cluster = Process::serving("up", &fixture(model), TIGHT).await;
        assert!(cluster.workers().await.iter().all(|worker| worker["window_pages"]["total"] == 9), "{model}");
        for (seed, tokens, answer) in [(1, 80, 4), (2, 400, 4), (3, 20, 380)] {
            let body = sampled(&prompt(seed, tokens), answer);
            let reference = bits(&roomy.generate(&body).await);
            for cached in [0, (tokens as u64 - 1) / 16 * 16] {
                let reply = cluster.generate(&body).await;
                assert_eq!((served(&reply)[0], bits(&reply)), (cached, reference.clone()), "{model}, {tokens}");
            }
        }
        let bodies: Vec<_> = (0..6).map(|seed| sampled(&prompt(seed % 3, 100 + 30 * seed as usize), 60)).collect();
        let ask = async |api: &Process| {
            json!(Vec::from_iter(join_all(bodies.iter().map(|it| api.generate(it))).await.iter().map(bits)))
        };
        assert_eq!(ask(&cluster).await, ask(&roomy).await, "{model}");
        cluster.assert_clean().await;
        cluster.command("verify");
    }
}

#[tokio::test]
async fn a_hand_off_moves_as_many_bytes_for_ten_windows_as_for_two() {
    let cluster = Process::serving("up", &fixture("tiny-mistral-swa"), "").await;
    let mut pulled = Vec::new();
    for (seed, tokens) in [(1, 80), (2, 400)] {
        assert_eq!(
            cluster.generate(&sampled(&prompt(seed, tokens), 1)).await["meta_info"]["transferred_tokens"],
            tokens - 1
        );
        pulled.push(cluster.metric("decode", "baton_handoff_bytes_total").await);
    }
    assert!(pulled[0] > 0 && pulled[1] == 2 * pulled[0], "{pulled:?}");
}

#[tokio::test]
async fn each_tier_and_a_peer_restore_a_long_prompt_for_its_own_tenant_under_any_split() {
    for model in MODELS {
        let store = tempfile::tempdir().unwrap();
        let storage =
            format!("--hicache-storage '{}' --hicache-storage-prefetch-policy wait_complete", store.path().display());
        let start = async |flags: &str| Process::serving("decode", &fixture(model), flags).await;
        let first = start(&format!("{storage} --max-total-tokens 512 --hicache-ratio 4 --tp-size 2 --pp-size 2")).await;
        let (space, document) = (TestNamespace("tenant-A", ""), prompt(1, 400));
        let body = space.body(&document);
        let cold = bits(&first.generate(&body).await);
        first.generate(&sampled(&prompt(2, 508), 4)).await;
        until_held(&first, &body, [0, 400, 400]).await;

        let fresh = start("--pp-size 3").await;
        let (peer, ids) = (control(&first).await, space.default_ids(&document));
        let stranger = fresh.generate(&hinted(&TestNamespace("tenant-B", "").body(&document), &peer, &ids)).await;
        assert_eq!((served(&stranger), fresh.metric("decode", "baton_handoff_bytes_total").await), ([0; 4], 0));
        let reply = fresh.generate(&hinted(&body, &peer, &ids)).await;
        assert_eq!((served(&reply), bits(&reply)), ([0, 0, 0, 384], cold.clone()), "{model}");

        let reply = first.generate(&body).await;
        assert_eq!((served(&reply), bits(&reply)), ([0, 384, 0, 0], cold.clone()), "{model}");

        let second = start(&storage).await;
        until_held(&second, &body, [0, 0, 400]).await;
        assert_eq!(held(&second, &space.body(&[&document[..200], &prompt(3, 100)].concat())).await, [0, 0, 192]);
        let reply = second.generate(&body).await;
        assert_eq!((served(&reply), bits(&reply)), ([0, 0, 384, 0], cold), "{model}");
        for worker in [first, fresh, second] {
            worker.assert_clean().await;
        }
    }
}
