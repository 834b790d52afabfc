//! The router's choice of a hand-off, and `--auto-roles`, on real processes.

use std::cell::Cell;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::harness::{Process, bits, eventually, prompt, sampled, with};
use crate::ranks_rig::Faults;
use crate::survival_rig::{answer, counted, long, mixed, moves, open, references};
use crate::transfer_rig::transferred;

#[tokio::test]
async fn a_long_prompt_stays_on_an_idle_decode_worker_and_is_handed_off_beside_a_stream() {
    let ((cluster, _throttle), unified) =
        tokio::join!(Faults::throttled("up", "--handoff auto"), Process::worker("decode", ""));
    let check = async |seed: u32, pulled: u64, why: &str| {
        // A status makes the router read the workers' latest times.
        cluster.workers().await;
        let body = with(sampled(&prompt(seed, 400), 2), json!({"rid": seed.to_string()}));
        let reply = cluster.generate(&body).await;
        let explanation = cluster.run(&format!("explain {seed}")).await;
        assert!(transferred(&reply) == pulled && explanation.contains(why), "{explanation}");
        assert_eq!(bits(&reply), bits(&unified.generate(&body).await));
    };
    check(11, 399, "chose a hand-off, because it had yet to measure one").await;
    check(12, 0, "left the prompt to decode, because the first token would come sooner").await;
    let _stream = open(&cluster, &with(long(), json!({"n": 1}))).await;
    check(13, 399, "chose a hand-off, because the prompt would hold up other answers").await;
    assert_eq!(counted(&cluster, "baton_router_handoff_decisions_total{reason=\"streams\"").await, 1);
}

#[tokio::test]
async fn a_decode_workers_own_threshold_is_kept() {
    let cluster = Process::up("--handoff auto --disaggregation-min-tokens 40").await;
    for (seed, tokens, pulled) in [(1, 50, 49), (2, 50, 49), (3, 30, 0)] {
        cluster.workers().await;
        assert_eq!(transferred(&cluster.generate(&sampled(&prompt(seed, tokens), 2)).await), pulled);
    }
}

/// Sends each body again and again, with none of it cached, until `is_done`. Every answer must have the reference's bits.
async fn under_load(cluster: &Process, bodies: &[Value], is_done: impl AsyncFnMut() -> bool) {
    let (expected, has_ended) = (references(bodies).await, Cell::new(false));
    let client = async |number: usize| {
        for turn in (0..).take_while(|_| !has_ended.get()) {
            let body = with(bodies[number].clone(), json!({"cache_salt": format!("{number} {turn}")}));
            assert!(answer(cluster, &body).await.unwrap() == expected[number], "request {number}");
        }
    };
    let watch = async {
        eventually("the roles have followed the load", is_done).await;
        has_ended.set(true);
    };
    tokio::join!(join_all((0..bodies.len()).map(client)), watch);
    cluster.assert_clean().await;
}

/// The workers that have been switched to `role`, and have work in it.
async fn newly_busy(cluster: &Process, role: &str) -> usize {
    let workers = cluster.workers().await;
    workers.iter().filter(|it| it["role"] == role && it["switched"] == true && it["rooms"] != 0).count()
}

#[tokio::test]
async fn long_prompts_turn_a_decode_worker_to_prefill_and_its_streams_move_with_their_bits() {
    let prompts = (0..4).map(|seed| with(mixed(seed, 1), json!({"prompt": prompt(seed, 1500), "n": 1})));
    let bodies = Vec::from_iter(prompts.chain((0..4).map(|seed| with(long(), json!({"n": 1, "seed": seed})))));
    // The least busy worker is switched. Now and then it has no stream at that moment, and so none to move.
    for _ in 0..3 {
        let cluster = Process::up("--prefill 1 --decode 2 --auto-roles --handoff auto").await;
        under_load(&cluster, &bodies, async || newly_busy(&cluster, "prefill").await == 1).await;
        assert_eq!(counted(&cluster, "baton_router_role_switches_total").await, 1);
        if moves(&cluster, "leaving").await > 0 {
            return;
        }
    }
    panic!("no switch moved a stream");
}
