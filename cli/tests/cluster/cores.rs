//! Workers on one host share its cores.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::Value;

use crate::harness::{Api, Process, baton, bits, eventually, fixture, pid, prompt, sampled};

/// The cores of this machine, if it has enough to share.
fn cores() -> Option<u64> {
    let cores = std::thread::available_parallelism().unwrap().get() as u64;
    if cores < 2 {
        eprintln!("skipped: sharing needs two cores");
    }
    (cores >= 2).then_some(cores)
}

/// `baton ARGUMENTS` with the default number of threads. Its table keeps the workers of other tests out of sight.
fn sharing(arguments: &str, table: &Path) -> Command {
    let mut command = baton(&format!("{arguments} --port 0 --device cpu --disaggregation-bootstrap-port 0"));
    command.arg("--model-path").arg(fixture("tiny-llama3")).arg("--core-table").arg(table);
    command
}

fn question() -> Value {
    sampled(&prompt(0, 40), 24)
}

async fn threads(worker: &Api) -> u64 {
    worker.metric(worker.workers().await[0]["role"].as_str().unwrap(), "baton_compute_threads").await
}

/// Asks `worker` the question until it has answered with `count` threads. Every answer must be the `expected` one.
async fn answers_with(worker: &Api, count: u64, expected: &Value) {
    eventually(&format!("it answers with {count} threads"), async || {
        assert_eq!(bits(&worker.generate(&question()).await), *expected);
        threads(worker).await == count
    })
    .await;
}

/// Keeps `worker` computing new prompts while `body` runs, whatever becomes of it.
async fn while_busy(worker: &Api, body: impl Future<Output = ()>) {
    let seed = AtomicU32::new(1);
    let send_prompts = async || loop {
        let request = sampled(&prompt(seed.fetch_add(1, Ordering::Relaxed), 1000), 1);
        let _ = worker.try_open("/generate", &request).await;
    };
    tokio::select! {
        () = body => {}
        _ = futures_util::future::join_all([(); 4].map(|()| send_prompts())) => {}
    }
}

#[tokio::test]
async fn each_role_has_all_the_cores_unless_the_other_is_computing_and_the_bits_stay_the_same() {
    let (Some(cores), folder) = (cores(), tempfile::tempdir().unwrap()) else { return };
    let cluster = Process::start(&mut sharing("up", &folder.path().join("cores"))).await;
    let (prefill, decode) = (cluster.worker_api("prefill").await, cluster.worker_api("decode").await);
    let (expected, prefill_pid) = (bits(&decode.generate(&question()).await), pid(&prefill.workers().await[0]));
    assert_eq!(threads(&decode).await, cores);
    answers_with(&prefill, cores, &expected).await;

    let half = cores.div_ceil(2);
    while_busy(&prefill, async {
        for signal in [libc::SIGSTOP, libc::SIGSTOP, libc::SIGKILL] {
            Process::signal(prefill_pid, libc::SIGCONT);
            answers_with(&decode, half, &expected).await;
            Process::signal(prefill_pid, signal);
            answers_with(&decode, cores, &expected).await;
        }
        // The worker that `baton up` starts in its place takes part too.
        answers_with(&decode, half, &expected).await;
    })
    .await;
    answers_with(&decode, cores, &expected).await;
}

#[tokio::test]
async fn workers_that_are_started_by_hand_share_too_and_leave_a_set_number_of_threads_alone() {
    let (Some(cores), folder) = (cores(), tempfile::tempdir().unwrap()) else { return };
    let table = folder.path().join("cores");
    let free = Process::start(&mut sharing("decode", &table)).await;
    let fixed = Process::start(&mut sharing(&format!("prefill --threads {cores}"), &table)).await;
    let expected = bits(&free.generate(&question()).await);
    while_busy(&fixed, answers_with(&free, 1, &expected)).await;
    assert_eq!(threads(&fixed).await, cores);
}

#[tokio::test]
async fn without_a_table_the_workers_of_a_cluster_get_fixed_halves() {
    let (Some(cores), folder) = (cores(), tempfile::tempdir().unwrap()) else { return };
    let cluster = Process::start(&mut sharing("up", &folder.path().join("missing/cores"))).await;
    cluster.assert_logged("cannot share cores with others", 2).await;
    for worker in cluster.workers().await {
        assert!(worker["device"].as_str().unwrap().contains(&format!(", {} thread", cores / 2)), "{worker}");
    }
    cluster.generate(&question()).await;
}
