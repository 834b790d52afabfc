//! A worker that is given `kv_hints` restores a prefix from its peer, within the request's namespace alone.

use serde_json::json;

use crate::harness::{Api, Process, bits, prompt, with};
use crate::hints_rig::{PAGE, SMALL_L1, TestNamespace, control, hinted, push_out_of_l1, served, until_held};

const SALTED: TestNamespace = TestNamespace("tenant-A", "");

/// Bytes pulled from any peer, tokens restored from hinted ones, and tokens computed.
async fn counters(worker: &Api) -> [u64; 3] {
    let role = worker.workers().await[0]["role"].as_str().unwrap().to_owned();
    [
        worker.metric(&role, "baton_handoff_bytes_total").await,
        worker.metric(&role, "baton_peer_fetch_tokens_total").await,
        worker.metric(&role, "baton_computed_tokens_total").await,
    ]
}

#[tokio::test]
async fn a_fresh_worker_restores_every_whole_page_in_any_namespace_by_either_form_of_id() {
    let (holder, fresh) = (Process::worker("decode", "").await, Process::worker("decode", "").await);
    let (document, peer) = (prompt(1, 1000), control(&holder).await);
    let spaces = [
        SALTED,
        TestNamespace("租户-é-🦀", ""),
        TestNamespace("", "adapter-7"),
        TestNamespace("tenant-A", "adapter-7"),
        TestNamespace::NONE,
    ];
    for space in spaces {
        let cold = holder.generate(&space.body(&document)).await;
        assert_eq!(served(&cold), [0; 4]);
        for ids in [space.default_ids(&document), space.dynamo_ids(&document)] {
            fresh.flush().await;
            let [bytes, restored, computed] = counters(&fresh).await;
            let reply = fresh.generate(&hinted(&space.body(&document), &peer, &ids)).await;
            assert_eq!((served(&reply), bits(&reply)), ([0, 0, 0, 992], bits(&cold)), "{space:?}");
            // The prompt's last 8 tokens, and 3 of the answer's.
            let after = counters(&fresh).await;
            assert!(after[0] > bytes && after[1..] == [restored + 992, computed + 11], "{space:?}: {after:?}");
        }
    }
    holder.assert_clean().await;
    fresh.assert_clean().await;
}

#[tokio::test]
async fn a_peer_supplies_what_it_holds_only_in_l2_and_either_role_can_be_either_end() {
    for (first, second) in [("decode", "prefill"), ("prefill", "decode")] {
        let (holder, fresh) = (Process::worker(first, SMALL_L1).await, Process::worker(second, "").await);
        let document = prompt(1, 600);
        let body = SALTED.body(&document);
        let cold = holder.generate(&body).await;
        until_held(&holder, &body, [592, 592, 0]).await;
        push_out_of_l1(&holder).await;
        until_held(&holder, &body, [0, 592, 0]).await;
        let reply = fresh.generate(&hinted(&body, &control(&holder).await, &SALTED.default_ids(&document))).await;
        assert_eq!((served(&reply), bits(&reply)), ([0, 0, 0, 592], bits(&cold)), "from {first}");
        holder.assert_clean().await;
        fresh.assert_clean().await;
    }
}

#[tokio::test]
async fn another_namespaces_hint_gives_no_token_and_causes_no_transfer() {
    let (holder, fresh) = (Process::worker("decode", "").await, Process::worker("decode", "").await);
    let peer = control(&holder).await;
    // Under an extra key alone, the default ids are the same for everybody.
    for (seed, owner) in [(1, SALTED), (2, TestNamespace("", "adapter-7"))] {
        let document = prompt(seed, 200);
        let cold = holder.generate(&owner.body(&document)).await;
        let before = counters(&fresh).await;
        for other in [
            TestNamespace("tenant-B", ""),
            TestNamespace("", "adapter-8"),
            TestNamespace("tenant-A", "adapter-8"),
            TestNamespace::NONE,
        ] {
            let ids = [owner.default_ids(&document), owner.dynamo_ids(&document), other.default_ids(&document)];
            let reply = fresh.generate(&hinted(&other.body(&document), &peer, &ids.concat())).await;
            assert_eq!((served(&reply), bits(&reply)), ([0; 4], bits(&cold)), "{other:?} after {owner:?}");
        }
        assert_eq!(counters(&fresh).await[..2], before[..2]);
        let reply = fresh.generate(&hinted(&owner.body(&document), &peer, &owner.default_ids(&document))).await;
        assert_eq!(served(&reply), [0, 0, 0, 192]);
    }
    holder.assert_clean().await;
    fresh.assert_clean().await;
}

#[tokio::test]
async fn a_hint_restores_only_the_unbroken_run_of_pages_that_its_event_ids_cover() {
    let (holder, fresh) = (Process::worker("decode", "").await, Process::worker("decode", "").await);
    let (document, peer) = (prompt(1, 200), control(&holder).await);
    let (body, ids) = (SALTED.body(&document), SALTED.default_ids(&document));
    let cold = holder.generate(&body).await;
    // The same tokens with no salt are there too, for a worker that would fetch by the hint's word alone.
    holder.generate(&TestNamespace::NONE.body(&document)).await;
    for (what, ids, pages) in [
        ("storage ids", SALTED.storage_ids(&document), 0),
        ("unsalted ids", TestNamespace::NONE.default_ids(&document), 0),
        ("another prompt's", SALTED.default_ids(&prompt(2, 200)), 0),
        ("all but the first", ids[1..].to_vec(), 0),
        ("the first five", ids[..5].to_vec(), 5),
        ("all but the fourth", [&ids[..3], &ids[4..]].concat(), 3),
        ("backwards", ids.iter().rev().copied().collect(), 12),
    ] {
        fresh.flush().await;
        let bytes = counters(&fresh).await[0];
        let reply = fresh.generate(&hinted(&body, &peer, &ids)).await;
        assert_eq!((served(&reply), bits(&reply)), ([0, 0, 0, pages * PAGE as u64], bits(&cold)), "{what}");
        assert_eq!(counters(&fresh).await[0] > bytes, pages > 0, "{what}");
    }

    // What a worker has itself, it does not fetch, and the hint need not name it.
    fresh.flush().await;
    fresh.generate(&SALTED.body(&document[..4 * PAGE + 1])).await;
    let reply = fresh.generate(&hinted(&body, &peer, &ids[4..])).await;
    assert_eq!((served(&reply), bits(&reply)), ([64, 0, 0, 128], bits(&cold)));
    holder.assert_clean().await;
    fresh.assert_clean().await;
}

#[tokio::test]
async fn a_stale_hint_or_a_dead_peer_changes_no_answer() {
    let holder = Process::worker("decode", "").await;
    let fresh = Process::worker("decode", "--disaggregation-timeout 2").await;
    let (document, peer) = (prompt(1, 200), control(&holder).await);
    let cold = bits(&holder.generate(&SALTED.body(&document)).await);
    let ask = async |peer: &str| {
        fresh.flush().await;
        let reply = fresh.generate(&hinted(&SALTED.body(&document), peer, &SALTED.default_ids(&document))).await;
        assert_eq!(bits(&reply), cold);
        served(&reply)
    };
    holder.flush().await;
    assert_eq!(ask(&peer).await, [0; 4]);
    holder.generate(&SALTED.body(&document[..100])).await;
    assert_eq!(ask(&peer).await, [0, 0, 0, 96]);
    assert_eq!(ask(&control(&fresh).await).await, [0; 4]);

    // Stopped and not killed, so that its port stays this test's.
    Process::signal(holder.pid(), libc::SIGSTOP);
    assert_eq!(ask(&peer).await, [0; 4]);
    Process::signal(holder.pid(), libc::SIGCONT);
    holder.assert_clean().await;
    fresh.assert_clean().await;
}

#[tokio::test]
async fn each_prompt_of_a_batch_follows_its_own_hint_once_for_all_its_samples() {
    let (holder, fresh) = (Process::worker("decode", "").await, Process::worker("decode", "").await);
    let (documents, peer) = ([prompt(1, 100), prompt(2, 200)], control(&holder).await);
    let body = with(SALTED.body(&[]), json!({"input_ids": documents, "sampling_params": {"n": 2}}));
    let cold = holder.generate(&body).await;
    let hint = hinted(&body, &peer, &SALTED.default_ids(&documents[1]))["kv_hints"].take();
    let replies = fresh.generate(&with(body, json!({"kv_hints": [null, hint]}))).await;
    for (choice, restored) in [0, 0, 192, 192].into_iter().enumerate() {
        assert_eq!((served(&replies[choice]), bits(&replies[choice])), ([0, 0, 0, restored], bits(&cold[choice])));
    }
    assert_eq!(counters(&fresh).await[1], 192);
}
