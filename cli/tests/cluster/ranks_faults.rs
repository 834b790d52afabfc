//! Ranks that pause, diverge, freeze or die.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::Value;

use crate::harness::{Api, Process, bits, eventually, prompt, sampled};
use crate::ranks_rig::{
    Faults, LLAMA, attempt, batched_references, end_of, expect_bits, pids, references, requests, worker,
};

/// Pools so small that pages are evicted and copied all the time.
const SMALL_POOLS: &str = "--max-total-tokens 256 --hicache-ratio 2 --kv-canary-sweep-interval 2";

#[tokio::test]
async fn the_checker_stays_quiet_while_single_ranks_pause_for_up_to_a_second() {
    let requests = requests(9);
    let references = references(LLAMA, &requests).await;
    let (worker, faults) = Faults::worker(LLAMA, &format!("--tp-size 2 --pp-size 2 {SMALL_POOLS}")).await;
    let pids = pids(&worker).await;
    (1..4).for_each(|rank| faults.inject(rank, "pause 20 16"));
    for (rank, milliseconds) in [(3, 1000), (0, 400), (1, 100), (2, 250)] {
        let pause = async {
            tokio::time::sleep(Duration::from_millis(RandomState::new().hash_one(rank) % 50)).await;
            Process::signal(pids[rank], libc::SIGSTOP);
            tokio::time::sleep(Duration::from_millis(milliseconds)).await;
            Process::signal(pids[rank], libc::SIGCONT);
        };
        tokio::join!(expect_bits(&worker, &requests, &references, "with pauses"), pause);
    }
    worker.assert_clean().await;
    assert!(worker.metric("decode", "baton_evicted_pages_total").await > 0);
    assert!(!worker.log().contains("ERROR"), "{}", worker.log());
}

/// Sends requests until the worker has ended, and gives the line that says why. No answer on the way may be wrong.
async fn exit_reason(worker: &mut Process, requests: &[Value], references: &[Value]) -> String {
    let pids = pids(worker).await;
    let replies = join_all(requests.iter().map(|request| attempt(worker.url(), request))).await;
    assert!(replies.contains(&None), "the worker answered everything");
    for (reply, reference) in replies.iter().zip(references) {
        assert!(reply.as_ref().is_none_or(|reply| bits(reply) == *reference));
    }
    let (is_success, log) = end_of(worker, &pids).await;
    assert!(!is_success);
    log.lines().find(|line| line.contains("the worker stops")).unwrap_or_else(|| panic!("{log}")).to_owned()
}

#[tokio::test]
async fn a_rank_that_evicts_another_page_or_skips_a_command_is_named_before_a_wrong_token_is_sent() {
    let requests = requests(12);
    let references = references(LLAMA, &requests).await;
    for (split, rank, fault, requests_sent, what) in [
        ("--tp-size 3", 2, "evict", 12, "its pages differ; L1 page "),
        ("--tp-size 2", 0, "evict", 12, "its pages differ; L1 page "),
        ("--pp-size 3", 1, "skip", 12, "it skipped the command"),
        // No order follows this one, so only a heartbeat can tell.
        ("--tp-size 2", 1, "skip", 1, "at command 0 (step): it skipped the command"),
    ] {
        let (mut worker, faults) = Faults::worker(LLAMA, &format!("{split} {SMALL_POOLS}")).await;
        faults.inject(rank, fault);
        let said = exit_reason(&mut worker, &requests[..requests_sent], &references).await;
        assert!(said.contains(&format!("rank {rank} diverged from the leader at command ")), "{said}");
        assert!(said.contains(what), "{said}");
    }
}

#[tokio::test]
async fn a_burst_of_cancellations_leaves_three_stages_in_step_and_a_divergence_is_still_found() {
    let body = |at: u32, tokens| sampled(&[prompt(1, 64), prompt(100 + at, 3)].concat(), tokens);
    let requests: Vec<Value> = (0..100).map(|at| body(at, 3)).collect();
    let references = batched_references(&*worker(LLAMA, "").await, &requests).await;
    let (mut worker, faults) = Faults::worker(LLAMA, "--pp-size 3").await;
    let leave = async |at: u32| {
        let mut stream = worker.open_stream("/generate", &body(1000 + at, 1900)).await;
        if at.is_multiple_of(2) {
            stream.chunk().await.unwrap();
        }
    };
    tokio::join!(join_all((0..100).map(leave)), expect_bits(&worker, &requests, &references, "beside cancellations"));
    worker.assert_clean().await;
    assert_eq!(worker.metric("decode", "baton_aborts_total").await, 100);

    faults.inject(2, "skip");
    let said = exit_reason(&mut worker, &requests[..1], &references).await;
    assert!(said.contains("rank 2 diverged from the leader at command ") && said.contains("(step)"), "{said}");
}

async fn lose(split: &str, rank: usize, signal: libc::c_int, is_busy: bool) {
    let (mut worker, _throttle) = Faults::throttled("decode", split).await;
    let pids = pids(&worker).await;
    let mut stream = None;
    if is_busy {
        let stream = stream.insert(worker.open_stream("/generate", &sampled(&prompt(1, 8), 2000)).await);
        stream.chunk().await.unwrap();
    }
    Process::signal(pids[rank], signal);
    let (is_success, log) = end_of(&mut worker, &pids).await;
    assert!(!is_success);
    // A killed leader takes its ranks with it before they can speak.
    if (rank, signal) != (0, libc::SIGKILL) {
        let how = if signal == libc::SIGSTOP { "it has been silent for 4 s" } else { "its process has ended" };
        assert!(log.contains(&format!("the worker stops, because rank {rank} is lost: {how}")), "{log}");
    }
    if let Some(stream) = stream {
        assert!(stream.bytes().await.is_err(), "a stream that was cut short looks whole");
    }
}

#[tokio::test]
async fn a_dead_rank_ends_the_whole_worker() {
    lose("--tp-size 2", 1, libc::SIGKILL, false).await;
    lose("--tp-size 2 --pp-size 2", 2, libc::SIGKILL, true).await;
    lose("--pp-size 3", 0, libc::SIGKILL, true).await;
}

#[cfg(target_os = "linux")]
async fn stopped_rank_dies_with_its_leader() {
    let mut worker = worker(LLAMA, "--tp-size 2").await;
    let pids = pids(&worker).await;
    Process::signal(pids[1], libc::SIGSTOP);
    Process::signal(pids[0], libc::SIGKILL);
    end_of(&mut worker, &pids).await;
}

/// The other ranks wait inside their step for longer than a rank may be silent.
async fn long_step_harms_nothing() {
    let (worker, faults) = Faults::worker(LLAMA, "--tp-size 2").await;
    let request = sampled(&prompt(1, 8), 2);
    faults.inject(1, "stall 5000");
    let stalled = async {
        worker.wait_for_log("injected fault").await;
        assert_eq!(worker.get("/health").await.0, 200);
    };
    let (reply, ()) = tokio::join!(worker.generate(&request), stalled);
    assert_eq!(bits(&reply), bits(&worker.generate(&request).await));
}

async fn router_turns_from_a_worker_with_a_frozen_rank() {
    let (frozen, spare) = (worker(LLAMA, "--tp-size 2").await, worker(LLAMA, "").await);
    let router = Process::router(&[], &[&frozen, &spare]).await;
    let requests = requests(4);
    let references = crate::same_bits::references(&spare, &requests).await;
    Process::signal(pids(&frozen).await[1], libc::SIGSTOP);
    eventually("the router has given it up", async || router.workers().await[0]["healthy"] == false).await;
    expect_bits(&router, &requests, &references, "on the spare worker").await;
}

async fn baton_up_restarts_a_worker_with_a_frozen_rank() {
    let cluster = Process::up("--prefill 0 --tp-size 2").await;
    let request = sampled(&prompt(1, 8), 2);
    let (reference, before) = (bits(&cluster.generate(&request).await), pids(&cluster).await);
    Process::signal(before[1], libc::SIGSTOP);
    let is_back = async |api: &Api| {
        let status = api.workers().await.remove(0);
        status["healthy"] == true && status["pid"] != before[0]
    };
    eventually("it is back", async || is_back(&cluster).await).await;
    assert_eq!(bits(&cluster.generate(&request).await), reference);
}

/// The cases run at once, because each takes seconds of waiting.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_frozen_rank_ends_the_whole_worker_and_a_long_step_does_not() {
    tokio::join!(
        lose("--tp-size 2", 1, libc::SIGSTOP, false),
        lose("--pp-size 3", 1, libc::SIGSTOP, true),
        lose("--tp-size 2", 0, libc::SIGSTOP, false),
        stopped_rank_dies_with_its_leader(),
        long_step_harms_nothing(),
        router_turns_from_a_worker_with_a_frozen_rank(),
        baton_up_restarts_a_worker_with_a_frozen_rank(),
    );
}
