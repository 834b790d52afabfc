//! How ranks find and refuse each other. Each "host" is a command on loopback; `ci/two-hosts` has real ones.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Command, Stdio};

use crate::harness::{Process, eventually, fixture, tiny_copy};
use crate::ranks_rig::{LLAMA, command, end_of, expect_bits, pids, references, requests};

const SECRET: &str = "0123456789abcdef0123";

/// The hosts of one worker.
struct Hosts {
    leader: SocketAddr,
    /// Bound and not listening. The leader can still bind the port, and the system gives it to no other test.
    _reservation: tokio::net::TcpSocket,
}

impl Hosts {
    fn new() -> Self {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        Self { leader: socket.local_addr().unwrap(), _reservation: socket }
    }

    fn node(&self, number: usize, flags: &str) -> Command {
        let place = format!("--tp-size 2 --nnodes 2 --node-rank {number} --dist-init-addr {}", self.leader);
        let mut command = command(LLAMA, &format!("{place} {flags}"));
        command.env("BATON_CLUSTER_SECRET", SECRET);
        command
    }
}

/// Starts `command` now, and gives whether it succeeded and what it said. Dropping the result kills it.
fn run(command: Command) -> impl Future<Output = (bool, String)> {
    let child = tokio::process::Command::from(command).stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    async {
        let output =
            tokio::time::timeout(crate::harness::TEST_TIMEOUT, child.wait_with_output()).await.unwrap().unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    }
}

#[test]
fn an_impossible_split_is_refused_at_start() {
    for (arguments, cause) in [
        ("decode --tp-size 9", "a TP size of 9 is too large for this model"),
        ("up --prefill-args '--pp-size 5'", "a PP size of 5 is more than this model's 4 layers"),
        ("decode --tp-size 3 --nnodes 2", "must be a multiple of --nnodes 2"),
        ("decode --tp-size 2 --node-rank 1", "--node-rank 1 must be less than --nnodes 1"),
        ("decode --tp-size 2 --nnodes 2", "needs --dist-init-addr"),
        ("decode --tp-size 2 --nnodes 2 --dist-init-addr 127.0.0.1:0", "that the other hosts can dial"),
        ("decode --pp-size 2 --steps-in-flight 4", "with --pp-size 2 the most is 3"),
        ("prefill --tp-size 2 --max-total-tokens 8", "less than one page"),
        (&format!("decode --tp-size 2 --nnodes 2 --dist-init-addr {}", Hosts::new().leader), "needs a cluster secret"),
    ] {
        let said = Process::refusal(&format!("{arguments} --port 0 --device cpu"), &fixture(LLAMA));
        assert!(said.contains(cause), "`{arguments}` said: {said}");
    }
}

#[tokio::test]
async fn hosts_agree_on_the_smallest_pools_give_the_same_bits_and_stop_together() {
    let (hosts, requests) = (Hosts::new(), requests(4));
    let other = run(hosts.node(1, "--pp-size 2 --max-total-tokens 512 --hicache-ratio 8"));
    let mut leader = Process::start(&mut hosts.node(0, "--pp-size 2 --max-total-tokens 1024 --hicache-ratio 1")).await;
    let status = leader.workers().await.remove(0);
    assert_eq!([&status["pages"]["total"], &status["host_pages"]["total"]], [32, 64]);
    assert_eq!(Vec::from_iter(status["ranks"].as_array().unwrap().iter().map(|rank| &rank["node"])), [0, 0, 1, 1]);
    expect_bits(&leader, &requests, &references(LLAMA, &requests).await, "on two hosts").await;

    let pids = pids(&leader).await;
    Process::signal(leader.pid(), libc::SIGTERM);
    assert!(end_of(&mut leader, &pids).await.0 && other.await.0);
}

#[tokio::test]
async fn when_either_host_dies_the_other_says_so_and_ends() {
    for victim in [0, 2] {
        let hosts = Hosts::new();
        let other = run(hosts.node(1, "--pp-size 2"));
        let mut leader = Process::start(&mut hosts.node(0, "--pp-size 2")).await;
        let pids = pids(&leader).await;
        Process::signal(pids[victim], libc::SIGKILL);
        let ends = [other.await, end_of(&mut leader, &pids).await];
        let (is_success, said) = &ends[victim / 2];
        // A host's first rank takes the others there with it, and the leader may hear of one of those first.
        let lost: &[usize] = if victim == 0 { &[0] } else { &[2, 3] };
        assert!(!is_success && lost.iter().any(|rank| said.contains(&format!("rank {rank} is lost"))), "{said}");
    }
}

#[tokio::test]
async fn ranks_that_differ_or_cannot_start_end_every_host_with_the_reason() {
    let altered = tiny_copy();
    let path = altered.path().join("model.safetensors");
    let mut weights = std::fs::read(&path).unwrap();
    *weights.last_mut().unwrap() ^= 1;
    std::fs::write(path, weights).unwrap();
    let empty = tempfile::tempdir().unwrap();
    let model = |folder: &tempfile::TempDir| format!("--model-path '{}'", folder.path().display());
    for (flags, reasons) in [
        (&*model(&altered), ["rank 1 differs from the leader", "in weights"]),
        ("--page-size 32", ["rank 1 differs from the leader", r#"in --page-size ("16" here, "32" there)"#]),
        ("--kv-cache-dtype int8", ["differs from the leader", r#"in --kv-cache-dtype ("bf16" here, "int8" there)"#]),
        ("--pp-size 2", ["differs from the leader", r#"in --pp-size ("1" here, "2" there)"#]),
        (&*model(&empty), ["rank 1 failed", "config.json"]),
    ] {
        let hosts = Hosts::new();
        let ends = tokio::join!(run(hosts.node(0, "")), run(hosts.node(1, flags)));
        for (is_success, said) in [ends.0, ends.1] {
            assert!(!is_success && reasons.iter().all(|reason| said.contains(reason)), "`{flags}`: {said}");
        }
    }
    let (is_success, said) = run(Hosts::new().node(0, "--dist-timeout 0.1")).await;
    assert!(!is_success && said.contains("rank 1, of --node-rank 1, did not connect"), "{said}");
}

#[tokio::test]
async fn the_leader_admits_no_rank_without_the_secret_and_closes_its_port_once_all_have_come() {
    let hosts = Hosts::new();
    let others = async {
        let mut stranger = hosts.node(1, "");
        stranger.env("BATON_CLUSTER_SECRET", "another secret altogether");
        let (is_success, said) = run(stranger).await;
        assert!(!is_success && said.contains("the cluster secrets differ"), "{said}");
        let (mut noise, silent) =
            (TcpStream::connect(hosts.leader).unwrap(), TcpStream::connect(hosts.leader).unwrap());
        noise.write_all(&[0xff; 64]).unwrap();
        let mut answer = Vec::new();
        noise.read_to_end(&mut answer).unwrap();
        assert_eq!(answer.len(), 32, "it gets a nonce and nothing else");
        (run(hosts.node(1, "")), silent)
    };
    let mut leader = hosts.node(0, "");
    let (leader, _running) = tokio::join!(Process::start(&mut leader), others);
    assert_eq!(pids(&leader).await.len(), 2);
    eventually("the port is free", async || TcpListener::bind(hosts.leader).is_ok()).await;
}
