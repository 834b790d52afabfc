//! Draining, SIGTERM and role switches.

mod roles;
mod workers;

use std::cell::Cell;

use futures_util::future::join_all;
use serde_json::json;

use crate::harness::{Process, baton, eventually, prompt, sampled, with};
use crate::ranks_rig::Faults;
use crate::survival_rig::*;
use crate::transfer_rig::{Fault, PROMPT_TOKENS, Pair, transferred};

#[tokio::test]
async fn draining_restarting_and_switching_each_worker_in_turn_gives_no_client_an_error() {
    let cluster = Process::up("--prefill 2 --decode 2").await;
    let bodies: Vec<_> = (0..28).map(|number| mixed(number, 300)).collect();
    let (expected, is_done) = (references(&bodies).await, Cell::new(false));
    let client = async |first: usize| {
        for number in (first..).map(|turn| turn % bodies.len()).take_while(|_| !is_done.get()) {
            assert!(answer(&cluster, &bodies[number]).await.unwrap() == expected[number], "request {number}");
        }
    };
    let operator = async {
        for index in 0..4 {
            let worker = cluster.workers().await.remove(index);
            let named = format!("--worker {}", worker["url"].as_str().unwrap());
            assert!(cluster.run(&format!("drain {named}")).await.ends_with("is drained.\n"));
            let drained = cluster.workers().await.remove(index);
            assert_eq!(json!([drained["draining"], drained["requests"], drained["rooms"]]), json!([true, 0, 0]));
            cluster.run(&format!("drain --undo {named}")).await;
            for is_switched in [true, false] {
                cluster.run(&format!("switch-role {named}")).await;
                let now = cluster.workers().await.remove(index);
                assert_eq!((now["role"] != worker["role"], &now["pid"]), (is_switched, &worker["pid"]));
                let load = async || cluster.workers().await[index]["load"] != 0;
                eventually("it has work in its new role", load).await;
            }
            restart(&cluster, &worker, libc::SIGTERM).await;
        }
        is_done.set(true);
    };
    tokio::join!(join_all((0..8).map(|first| client(3 * first))), operator);
    assert!(moves(&cluster, "leaving").await > 0);
    cluster.assert_clean().await;
}

#[tokio::test]
async fn a_switched_worker_does_the_other_roles_work_and_a_new_router_accepts_it() {
    let (one, other) = tokio::join!(Process::worker("prefill", ""), Process::worker("decode", ""));
    let reply = one.ask("/pd_role_switch", &json!({"new_role": "decode"})).await;
    assert_eq!(json!([reply["success"], reply["old_role"], reply["new_role"]]), json!([true, "prefill", "decode"]));
    other.run("switch-role prefill").await;
    let router = Process::router(&[&one], &[&other]).await;
    assert_eq!(transferred(&router.generate(&sampled(&prompt(1, 50), 2)).await), 49);
    assert_eq!(one.metric("decode", "baton_handoffs_pulled_total").await, 1);
}

#[tokio::test]
async fn on_sigterm_a_worker_or_a_cluster_finishes_its_streams_and_then_ends() {
    let body = long();
    let reference = references(std::slice::from_ref(&body)).await.remove(0);
    for mut server in [Process::worker("decode", "").await, Process::up("").await] {
        let stream = open(&server, &body).await;
        Process::signal(server.pid(), libc::SIGTERM);
        assert!(read(stream, &body).await.unwrap() == reference);
        assert!(server.wait().success());
    }
}

#[tokio::test]
async fn on_sigterm_prefill_takes_nothing_new_and_sees_its_handoff_through() {
    let mut pair = Pair::start("", "").await;
    pair.relay.set(Some(Fault::Hold));
    let leave = async {
        pair.relay.wait_until_holding().await;
        Process::signal(pair.prefill.pid(), libc::SIGTERM);
        eventually("it is not ready", async || pair.prefill.get("/health").await.0 == 503).await;
        assert!(pair.ask(2).await["meta_info"]["handoff_fallback"].as_str().unwrap().contains("draining"));
        pair.relay.release().await;
    };
    assert_eq!(transferred(&tokio::join!(pair.ask(1), leave).0), PROMPT_TOKENS - 1);
    assert!(pair.prefill.wait().success());
}

#[tokio::test]
async fn work_that_outlasts_the_drain_timeout_does_not_keep_a_worker() {
    let mut worker = Process::worker("decode", "--drain-timeout 0.2").await;
    let Some(thread) = StuckThread::new(&worker, "rank") else { return };
    let body = sampled(&prompt(1, 50), 2);
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let reply = tokio::spawn(client.post(format!("{}/generate", worker.url())).json(&body).send());
    eventually("it has the request", async || worker.workers().await[0]["requests"] == 1).await;
    Process::signal(worker.pid(), libc::SIGTERM);
    assert!(reply.await.unwrap().is_err());
    drop(thread);
    assert!(worker.wait().success());
}

#[tokio::test]
async fn the_only_decode_worker_finishes_a_queued_batch_of_samples_before_it_is_drained() {
    let (cluster, throttle) =
        Faults::throttled("up", "--prefill 0 --max-running-requests 1 --max-queued-requests 4 --worker-wait-timeout 1")
            .await;
    let body = json!({"prompt": Vec::from_iter((0..8).map(|seed| prompt(seed, 20))), "n": 2, "ignore_eos": true});
    let blocker =
        cluster.open_stream("/v1/completions", &with(long(), json!({"n": 1, "prompt": [5], "max_tokens": 2000}))).await;
    let drain = async {
        eventually("the batch is queued", async || cluster.workers().await[0]["waiting"] == 8).await;
        cluster.ask("/drain", &json!({})).await;
        drop((blocker, throttle));
    };
    let (reply, ()) = tokio::join!(cluster.ask("/v1/completions", &body), drain);
    assert_eq!(reply["choices"].as_array().unwrap().len(), 16);
    assert!(cluster.run("drain").await.ends_with("is drained.\n"));
}

#[tokio::test]
async fn a_worker_that_sticks_is_not_reported_as_drained() {
    let worker = Process::worker("decode", "--stall-timeout 1").await;
    let Some(_thread) = StuckThread::new(&worker, "rank") else { return };
    let drain = async {
        eventually("it has the request", async || worker.workers().await[0]["requests"] == 1).await;
        baton("drain").args(["--url", worker.url()]).output().unwrap()
    };
    let body = sampled(&prompt(1, 50), 2);
    tokio::select! {
        _ = worker.generate(&body) => panic!("it was answered"),
        output = drain => assert!(!output.status.success() && String::from_utf8(output.stderr).unwrap().contains("stalled")),
    }
}

#[tokio::test]
async fn a_drain_that_reaches_only_some_workers_names_those_that_it_changed() {
    let (prefill, decode) = tokio::join!(Process::worker("prefill", ""), Process::worker("decode", ""));
    let router = Process::router(&[&prefill], &[&decode]).await;
    Process::signal(prefill.pid(), libc::SIGSTOP);
    let (status, reply) = router.post("/drain", &json!({})).await;
    assert_eq!(status, 503, "{reply}");
    let message = reply["error"]["message"].as_str().unwrap();
    assert!(message.starts_with(&format!("{} was not changed: ", prefill.url())), "{message}");
    assert!(message.ends_with(&format!("; these were changed: {}", decode.url())), "{message}");
}
