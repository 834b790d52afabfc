//! What the tests of ranks share.

use std::process::Command;

use futures_util::future::join_all;
use serde_json::Value;

use crate::harness::{Api, Process, baton, bits, eventually, fixture, pid, prompt, sampled, server};
use crate::lifecycle::has_ended;

pub const LLAMA: &str = "tiny-llama3";
/// A model with one KV head, and layers with a sliding window.
pub const GEMMA: &str = "tiny-gemma3";

/// A decode worker on the fixture `model`, not yet started.
pub fn command(model: &str, flags: &str) -> Command {
    let mut command = baton("decode --port 0 --device cpu --threads 1 --model-path");
    command.arg(fixture(model)).args(shlex::split(flags).unwrap());
    command
}

pub async fn worker(model: &str, flags: &str) -> Process {
    Process::start(&mut command(model, flags)).await
}

/// Requests of many lengths, with three prefixes between them.
pub fn requests(count: u32) -> Vec<Value> {
    (0..count).map(|at| sampled(&[prompt(at % 3, 33), prompt(100 + at, (at * 29 % 70) as usize)].concat(), 6)).collect()
}

/// The reference answers: each request alone, on a cold worker with one rank.
pub async fn references(model: &str, requests: &[Value]) -> Vec<Value> {
    crate::same_bits::references(&*worker(model, "").await, requests).await
}

/// Reference answers from one batch, for when one request at a time would take too long.
pub async fn batched_references(worker: &Api, requests: &[Value]) -> Vec<Value> {
    join_all(requests.iter().map(|request| worker.generate(request))).await.iter().map(bits).collect()
}

/// Sends all the requests at once, checks their bits, and gives the replies.
pub async fn expect_bits(worker: &Api, requests: &[Value], references: &[Value], what: &str) -> Vec<Value> {
    let replies = join_all(requests.iter().map(|request| worker.generate(request))).await;
    for (at, (reply, reference)) in replies.iter().zip(references).enumerate() {
        assert!(bits(reply) == *reference, "request {at} differs: {what}");
    }
    replies
}

/// The processes of a lone worker, by rank.
pub async fn pids(worker: &Api) -> Vec<u32> {
    let status = worker.workers().await.remove(0);
    status["ranks"].as_array().unwrap().iter().map(pid).collect()
}

/// Waits until `worker` and its ranks `pids` have ended, and gives whether it succeeded, and its log.
pub async fn end_of(worker: &mut Process, pids: &[u32]) -> (bool, String) {
    let log = worker.whole_log().await;
    eventually("every rank has ended", async || pids.iter().all(|&pid| has_ended(pid))).await;
    (worker.wait().success(), log)
}

/// Sends a request whose worker may end before it answers, and gives the reply if there is one.
pub async fn attempt(url: &str, body: &Value) -> Option<Value> {
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let response = client.post(format!("{url}/generate")).json(body).send().await.ok()?;
    response.error_for_status().ok()?.json().await.ok()
}

/// Where a debug build looks for faults to inject.
pub struct Faults(tempfile::TempDir);

impl Faults {
    pub async fn worker(model: &str, flags: &str) -> (Process, Self) {
        Self::start(&mut command(model, flags)).await
    }

    /// `baton COMMAND` on the tiny Llama. Until the second value is dropped, each step takes 20 ms or more, so that a long
    /// answer is still running when the test comes to disturb it, however late that is.
    pub async fn throttled(command: &str, flags: &str) -> (Process, Self) {
        let (process, faults) = Self::start(&mut server(command, &fixture(LLAMA), flags)).await;
        faults.throttle();
        (process, faults)
    }

    /// Makes each step take 20 ms or more, until this is dropped.
    pub fn throttle(&self) {
        std::fs::write(self.0.path().join("slow"), "").unwrap();
    }

    pub async fn start(command: &mut Command) -> (Process, Self) {
        let folder = tempfile::tempdir().unwrap();
        (Process::start(command.env("BATON_FAULTS", folder.path())).await, Self(folder))
    }

    /// Injects `fault`, which takes effect at the rank's next order.
    pub fn inject(&self, rank: usize, fault: &str) {
        let draft = self.0.path().join("draft");
        std::fs::write(&draft, fault).unwrap();
        std::fs::rename(draft, self.0.path().join(rank.to_string())).unwrap();
    }
}
