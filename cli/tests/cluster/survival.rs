//! Workers that die, freeze or stick, and the streams that were on them.

use futures_util::future::join_all;
use serde_json::json;

use crate::harness::{
    Process, baton, bits, eventually, pid, prompt, read_json, sampled, tiny_altered, tiny_copy, with,
};
use crate::ranks_rig::Faults;
use crate::survival_rig::*;
use crate::transfer_rig::{Fault, Pair, by, transferred};

#[tokio::test]
async fn a_stream_outlives_a_worker_that_is_killed_or_frozen_with_or_without_another() {
    let body = long();
    let reference = references(std::slice::from_ref(&body)).await.remove(0);
    for (flags, signal) in [("--decode 2", libc::SIGKILL), ("--decode 2", libc::SIGSTOP), ("", libc::SIGKILL)] {
        let (cluster, throttle) = Faults::throttled("up", flags).await;
        let stream = open(&cluster, &body).await;
        let disturb = async {
            let has_begun = async || cluster.metric("decode", "baton_sampled_tokens_total").await >= 40;
            eventually("each sample has some tokens", has_begun).await;
            let victim = pid(&busy_decoder(&cluster).await);
            Process::signal(victim, signal);
            drop(throttle);
            victim
        };
        let (answer, victim) = tokio::join!(read(stream, &body), disturb);
        assert!(answer.unwrap() == reference, "{flags} {signal}");
        assert!(moves(&cluster, "lost").await > 0);
        if signal == libc::SIGSTOP {
            Process::signal(victim, libc::SIGCONT);
        }
        cluster.assert_clean().await;
    }
}

#[tokio::test]
async fn a_stream_is_not_continued_by_a_worker_that_came_back_with_other_weights() {
    let altered = tiny_altered();
    let (old, _throttle) = Faults::throttled("decode", "").await;
    let flags = format!("route --port 0 --worker-wait-timeout 3 --decode {}", old.url());
    let (router, body) = (Process::start(&mut baton(&flags)).await, long());
    let (stream, port) = (open(&router, &body).await, old.url().rsplit(':').next().unwrap().to_owned());
    drop(old);
    let new = Process::serving("decode", altered.path(), &format!("--port {port}")).await;
    assert!(read(stream, &body).await.unwrap_err().contains("server_error"));
    assert_eq!(new.metric("decode", "baton_steps_total").await, 0);
    router.wait_for_workers().await;
    answer(&router, &mixed(0, 8)).await.unwrap();
}

#[tokio::test]
async fn a_queued_prompt_is_not_run_by_a_worker_that_came_back_with_another_tokenizer() {
    const SENT: &str = "baton_router_worker_requests_total";
    let altered = tiny_copy();
    let path = altered.path().join("tokenizer.json");
    std::fs::write(&path, with(read_json(&path), json!({"normalizer": {"type": "Lowercase"}})).to_string()).unwrap();

    let (old, _throttle) = Faults::throttled("decode", "--max-running-requests 1").await;
    let router =
        Process::start(&mut baton(&format!("route --port 0 --worker-wait-timeout 3 --decode {}", old.url()))).await;
    let (_blocker, body) = (open(&router, &with(long(), json!({"n": 16}))).await, mixed(1, 8));
    eventually("the samples are queued", async || counted(&router, SENT).await == 16).await;
    let replace = async {
        eventually("the request is sent", async || counted(&router, SENT).await == 17).await;
        let port = old.url().rsplit(':').next().unwrap().to_owned();
        drop(old);
        Process::serving("decode", altered.path(), &format!("--port {port}")).await
    };
    let (outcome, new) = tokio::join!(answer(&router, &body), replace);
    assert!(outcome.unwrap_err().starts_with("503"));
    assert_eq!(new.metric("decode", "baton_steps_total").await, 0);
}

/// A free port below the range that the system gives out, so that no other socket takes it while its owner restarts.
fn unassigned_udp_port() -> u16 {
    let range = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap();
    let end: u32 = range.split_whitespace().next().unwrap().parse().unwrap();
    // Test runs that share a machine start at different ports.
    let mut ports = (1024..end).cycle().skip(std::process::id() as usize % end as usize).take(end as usize);
    ports.find(|&port| std::net::UdpSocket::bind(("127.0.0.1", port as u16)).is_ok()).expect("no port is free") as u16
}

#[tokio::test]
async fn prefill_is_killed_five_times_under_load_and_hands_off_again_from_the_same_ports() {
    let port = unassigned_udp_port();
    let cluster = Process::up(&format!("--prefill-args '--disaggregation-bootstrap-port {port}'")).await;
    let bodies: Vec<_> = (0..40).map(|number| mixed(number, 20)).collect();
    let expected = references(&bodies).await;
    for (bodies, expected) in bodies.chunks(8).zip(expected.chunks(8)) {
        let prefill = cluster.workers().await.remove(0);
        let load = join_all(bodies.iter().map(async |body| answer(&cluster, body).await.unwrap()));
        assert!(tokio::join!(load, restart(&cluster, &prefill, libc::SIGKILL)).0 == expected);
    }
    let mut seed = 1000;
    let hands_off = async || {
        seed += 1;
        transferred(&cluster.generate(&sampled(&prompt(seed, 50), 1)).await) == 49
    };
    eventually("prefill is used again", hands_off).await;
    cluster.assert_clean().await;
}

#[tokio::test]
async fn with_no_decode_worker_left_a_request_gets_a_503_and_prefill_holds_nothing() {
    let (prefill, decode) = tokio::join!(Process::worker("prefill", ""), Process::worker("decode", ""));
    let router = Process::router(&[&prefill], &[&decode]).await;
    drop(decode);
    assert_eq!(router.post("/generate", &sampled(&prompt(1, 50), 1)).await.0, 503);
    assert_eq!(router.get("/health").await.0, 503);
    assert_eq!(prefill.metric("prefill", "baton_steps_total").await, 0);
}

#[tokio::test]
async fn a_prefill_worker_that_freezes_in_a_transfer_costs_only_that_handoff() {
    let pair = Pair::start("", "").await;
    pair.relay.set(Some(Fault::Hold));
    let freeze = async {
        pair.relay.wait_until_holding().await;
        Process::signal(pair.prefill.pid(), libc::SIGSTOP);
        pair.decode.generate(&sampled(&prompt(9, 30), 4)).await;
    };
    assert_eq!(transferred(&tokio::join!(pair.ask(1), freeze).0), 0);
    Process::signal(pair.prefill.pid(), libc::SIGCONT);
    pair.relay.release().await;
    assert_eq!(pair.ask(1).await["meta_info"]["cached_tokens"], 192);
    pair.assert_clean().await;
}

#[tokio::test]
async fn pages_of_an_aborted_transfer_come_back_though_prefill_never_answers_again() {
    let pair = Pair::start("", "").await;
    pair.relay.set(Some(Fault::Hold));
    tokio::select! {
        _ = pair.ask(1) => panic!("it was answered without its pages"),
        () = pair.relay.wait_until_holding() => {}
    }
    Process::signal(pair.prefill.pid(), libc::SIGKILL);
    pair.decode.assert_clean().await;
}

#[tokio::test]
async fn a_worker_whose_forward_pass_sticks_is_out_until_it_goes_on() {
    let (stuck, other) = tokio::join!(Process::worker("decode", ""), Process::worker("decode", ""));
    let (router, body) = (Process::router(&[], &[&stuck, &other]).await, mixed(2, 30));
    let Some(thread) = StuckThread::new(&stuck, "rank") else { return };
    assert!(answer(&router, &body).await == answer(&other, &body).await);
    assert_eq!(moves(&router, "lost").await, 1);
    let (status, said) = stuck.get("/health").await;
    assert!(status == 503 && said.contains("stalled"), "{said}");
    drop(thread);
    router.assert_clean().await;

    let thread = StuckThread::new(&stuck, "sched");
    assert_eq!(stuck.get("/health").await.0, 503);
    drop(thread);
    router.assert_clean().await;
}

#[tokio::test]
async fn a_stuck_prefill_worker_gives_its_prompts_back_and_the_watchdog_ends_it() {
    let flags = "--stall-timeout 1 --watchdog-timeout 4";
    let (prefill, decode) = tokio::join!(Process::worker("prefill", flags), Process::worker("decode", ""));
    let Some(_thread) = StuckThread::new(&prefill, "rank") else { return };
    let reply = decode.generate(&by(&prefill, sampled(&prompt(1, 50), 4)).await).await;
    assert!(reply["meta_info"]["handoff_fallback"].as_str().unwrap().contains("stalled"), "{reply}");
    prefill.wait_for_log("--watchdog-timeout").await;
}

#[tokio::test]
async fn a_saturated_worker_stays_healthy() {
    // These kernels are so slow on x86 that one layer takes longer than the timeout.
    let flags = "--stall-timeout 2 --cpu-kernels portable --chunked-prefill-size -1";
    let (worker, is_done) = (Process::worker("decode", flags).await, std::cell::Cell::new(false));
    let load = async {
        worker.generate(&sampled(&prompt(1, 1700), 1)).await;
        is_done.set(true);
    };
    let watch = eventually("the prompt is done", async || {
        assert_eq!(worker.get("/health").await.0, 200);
        is_done.get()
    });
    tokio::join!(load, watch);
}

#[tokio::test]
async fn eight_long_answers_take_turns_in_room_for_two_and_one_that_cannot_fit_is_refused() {
    let (cluster, unified) =
        tokio::join!(Process::up("--decode-args '--max-total-tokens 512'"), Process::worker("decode", ""));
    let penalties = json!({"sampling_params": {"frequency_penalty": 0.5, "repetition_penalty": 1.1}});
    let bodies: Vec<_> = (0..8).map(|seed| with(sampled(&prompt(seed, 56), 200), penalties.clone())).collect();
    for (reply, body) in join_all(bodies.iter().map(|body| cluster.generate(body))).await.iter().zip(&bodies) {
        assert_eq!(bits(reply), bits(&unified.generate(body).await));
    }
    assert!(cluster.metric("decode", "baton_preemptions_total").await > 0);
    let (status, refusal) = cluster.post("/generate", &sampled(&prompt(0, 500), 14)).await;
    assert!(status == 400 && refusal.to_string().contains("holds 512 tokens"), "{refusal}");
    assert_eq!(refusal["error"]["code"], "context_length_exceeded");
    cluster.assert_clean().await;
}
