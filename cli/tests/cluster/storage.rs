//! Answers from L3 have the bits of cold ones, on a folder and, under `ci/stores`, on Redis and S3.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::json;

use crate::harness::{Process, eventually, fixture};
use crate::hints_rig::held;
use crate::sidecars::{FEWEST_STATES, model_with_large_state};
use crate::storage_rig::{PAGE, PAGES, Rig, State, TOKENS, counter, forget, until_counted};

/// Runs each function as a test on every store.
macro_rules! on_every_store {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::storage_rig::{Kind, Rig, Store};

            async fn on(kind: Kind) {
                if let Some(store) = Store::new(kind) {
                    super::$test(Rig::new(store).await).await;
                }
            }

            #[tokio::test]
            async fn folder() {
                on(Kind::Folder).await;
            }

            #[tokio::test]
            async fn redis() {
                on(Kind::Redis).await;
            }

            #[tokio::test]
            async fn s3() {
                on(Kind::S3).await;
            }
        }
    )*};
}

on_every_store!(
    a_new_worker_answers_from_what_an_earlier_one_stored,
    decode_restores_its_part_while_prefill_computes_the_rest,
    conversations_that_cycle_through_small_pools_come_back_as_themselves,
    sidecar_state_comes_back_with_its_pages_under_another_split,
    a_state_of_a_published_size_comes_back,
    a_stalled_read_delays_no_other_request,
    a_stalled_read_is_computed_instead,
    requests_succeed_while_the_store_is_gone_and_use_it_when_it_is_back,
);

async fn a_new_worker_answers_from_what_an_earlier_one_stored(rig: Rig) {
    rig.warm([1]).await;
    // Pages that were made in another way have other keys, and share the store in peace.
    let unlike = rig.worker("--page-size 8").await;
    assert_eq!(rig.ask(&unlike, 1).await, 0);

    let worker = rig.worker("--log-level debug").await;
    let meta = &rig.reply(&worker, 1, TOKENS + 8).await["meta_info"];
    assert_eq!(meta["cached_tokens_details"], json!({"device": 0, "host": 0, "storage": TOKENS, "peer": 0}));
    assert_eq!(worker.metric("decode", "baton_computed_tokens_total").await, 8 + 3);
    for (name, count) in [("hit_tokens", TOKENS), ("pages_read", PAGES), ("pages_written", 0), ("errors", 0)] {
        assert_eq!(counter(&worker, name).await, count, "{name}");
    }
    assert_eq!(rig.ask(&worker, 1).await, 0, "L1 has it now");
    assert_keeps_secrets(&rig, &worker).await;
    worker.assert_clean().await;
}

/// Has a worker with the first flags store a prompt, and one with the second answer from the store.
async fn assert_comes_back(rig: &Rig, [writer, reader]: [&str; 2]) {
    let ((writer, reader), body) = (tokio::join!(rig.worker(writer), rig.worker(reader)), rig.body(1, TOKENS + 8));
    writer.generate(&body).await;
    eventually("L3 has the prompt", async || held(&reader, &body).await[2] == TOKENS).await;
    assert_eq!(rig.ask(&reader, 1).await, TOKENS);
    for worker in [&writer, &reader] {
        assert_eq!(counter(worker, "errors").await, 0);
        worker.assert_clean().await;
    }
}

async fn sidecar_state_comes_back_with_its_pages_under_another_split(rig: Rig) {
    let rig = Rig::serving(rig.store, &fixture("tiny-glm5_next")).await;
    assert_comes_back(&rig, ["--tp-size 2", "--pp-size 2"]).await;
}

async fn a_state_of_a_published_size_comes_back(rig: Rig) {
    let model = model_with_large_state();
    assert_comes_back(&Rig::serving(rig.store, model.path()).await, [FEWEST_STATES; 2]).await;
}

async fn decode_restores_its_part_while_prefill_computes_the_rest(rig: Rig) {
    rig.warm([1, 2]).await;
    let cluster = rig.start("up", "").await;
    let sources = async |seed, prompt_tokens| {
        let meta = &rig.reply(&cluster, seed, prompt_tokens).await["meta_info"];
        [&meta["cached_tokens_details"]["storage"], &meta["transferred_tokens"]].map(|it| it.as_u64().unwrap())
    };
    let on_both = async |name| [cluster.metric("prefill", name).await, cluster.metric("decode", name).await];

    assert_eq!(sources(1, TOKENS + 8).await, [TOKENS, 0]);
    assert_eq!(on_both("baton_storage_hit_tokens_total").await, [0, TOKENS]);
    assert_eq!(sources(2, TOKENS + 101).await, [TOKENS, 100]);
    assert_eq!(on_both("baton_storage_hit_tokens_total").await, [TOKENS, 2 * TOKENS]);
    assert_eq!(on_both("baton_computed_tokens_total").await[0], 100);
    cluster.assert_clean().await;
}

async fn conversations_that_cycle_through_small_pools_come_back_as_themselves(rig: Rig) {
    let worker = rig.worker("--max-total-tokens 512 --hicache-ratio 1").await;
    // The tokens that any tier served, and those that L3 did.
    let round = async || {
        let replies = join_all((0..20).map(|seed| rig.reply(&worker, seed, TOKENS + 8))).await;
        let sum = |field| replies.iter().map(|reply| reply.pointer(field).unwrap().as_u64().unwrap()).sum::<u64>();
        ["/meta_info/cached_tokens", "/meta_info/cached_tokens_details/storage"].map(sum)
    };
    assert_eq!(round().await, [0, 0]);
    until_counted(&worker, "pages_written", 20 * PAGES).await;
    let [first, second] = [round().await, round().await];
    let [cached, served] = [0, 1].map(|index| first[index] + second[index]);
    // L1 and L2 can have no more than 512 tokens each when a round starts.
    assert!(served >= 2 * (20 * TOKENS - 1024), "{served}");
    assert!(counter(&worker, "pages_read").await >= served / PAGE);
    assert_eq!(worker.metric("decode", "baton_computed_tokens_total").await, 3 * 20 * (TOKENS + 8 + 3) - cached);
    worker.assert_clean().await;
}

async fn a_stalled_read_delays_no_other_request(rig: Rig) {
    rig.warm([1, 2]).await;
    let worker = rig.worker("").await;
    rig.store.set(State::AboutToStall);
    let other = async {
        eventually("a read has stalled", async || rig.store.state() == State::Stalled).await;
        let served = rig.ask(&worker, 1).await;
        rig.store.set(State::Working);
        served
    };
    // The first request gets all its pages only if it is still waiting when the other has ended.
    assert_eq!(tokio::join!(rig.ask(&worker, 2), other), (TOKENS, TOKENS));
}

async fn a_stalled_read_is_computed_instead(rig: Rig) {
    rig.warm([2]).await;
    let worker = rig.worker("--hicache-storage-prefetch-policy timeout").await;
    rig.store.set(State::AboutToStall);
    // On a busy machine the deadline can pass during the lookup, before any page is read.
    eventually("a read has stalled", async || {
        forget(&worker).await;
        assert!(rig.ask(&worker, 2).await < TOKENS);
        rig.store.state() == State::Stalled
    })
    .await;
    assert_eq!(counter(&worker, "errors").await, 0, "the request's deadline came before the store's");

    rig.store.set(State::Working);
    assert_eq!(rig.ask(&worker, 2).await, 0, "L1 has it, unharmed by the late page");
    until_restored(&rig, &worker, 2).await;
}

/// Waits until `worker`, with L1 and L2 empty, gets the whole prompt of `seed` from L3.
async fn until_restored(rig: &Rig, worker: &Process, seed: u32) {
    eventually("the store serves the prompt", async || {
        forget(worker).await;
        rig.ask(worker, seed).await == TOKENS
    })
    .await;
}

async fn requests_succeed_while_the_store_is_gone_and_use_it_when_it_is_back(rig: Rig) {
    rig.warm([1]).await;
    let worker = rig.worker("").await;
    // Each outage has a new prompt, because pages that still wait to be written count as stored.
    for (outage, seed) in [(State::Gone, 2), (State::Silent, 3)] {
        rig.store.set(outage);
        let errors = counter(&worker, "errors").await;
        assert_eq!(rig.ask(&worker, seed).await, 0);
        until_counted(&worker, "errors", errors + 1).await;
        rig.store.set(State::Working);
        until_restored(&rig, &worker, 1).await;
        forget(&worker).await;
    }
    worker.wait_for_log("WARN").await;
    assert_keeps_secrets(&rig, &worker).await;
}

async fn assert_keeps_secrets(rig: &Rig, worker: &Process) {
    let shown = worker.log() + &worker.get("/metrics").await.1 + &worker.get("/status").await.1;
    assert!(!shown.contains(&rig.salt()) && (rig.store.secret.is_empty() || !shown.contains(&rig.store.secret)));
}

#[tokio::test]
async fn each_prefetch_policy_waits_as_long_as_it_says() {
    let stalled = async |policy| {
        let rig = Rig::on_folder().await;
        rig.warm([1]).await;
        let worker = rig.worker(&format!("--hicache-storage-prefetch-policy {policy}")).await;
        rig.store.set(State::AboutToStall);
        (rig, worker)
    };
    // What `timeout` waits at least. A busy machine can only make a wait longer.
    const TIMEOUT: Duration = Duration::from_secs(1);
    let time_to_give_up = async |(rig, worker): &(Rig, Process)| {
        let began = Instant::now();
        let reply = worker.generate(&rig.body(1, TOKENS + 8)).await;
        assert_eq!(reply["meta_info"]["cached_tokens"], 0);
        began.elapsed()
    };
    let (timed, patient) = tokio::join!(stalled("timeout"), stalled("wait_complete"));
    // `wait_complete` starts first, and is still waiting when `timeout` has given up.
    let meanwhile = async {
        eventually("the first read has stalled", async || patient.0.store.state() == State::Stalled).await;
        assert!(time_to_give_up(&timed).await >= TIMEOUT);
        patient.0.store.set(State::Working);
    };
    assert_eq!(tokio::join!(patient.0.ask(&patient.1, 1), meanwhile).0, TOKENS);

    eventually("best_effort gives up sooner than timeout can", async || {
        let eager = stalled("best_effort").await;
        let took = time_to_give_up(&eager).await;
        eager.0.store.set(State::Working);
        until_restored(&eager.0, &eager.1, 1).await;
        took < TIMEOUT
    })
    .await;
}
