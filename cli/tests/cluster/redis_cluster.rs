//! L3 in a real Redis Cluster of three nodes, which the test starts under `ci/stores`.

use std::ffi::OsStr;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::json;

use crate::gpu::say;
use crate::harness::{Process, eventually};
use crate::storage_rig::{PAGES, Rig, TOKENS, counter, forget, until_counted};

const PASSWORD: &str = "the-password-of-this-test";

struct Node {
    port: u16,
    command: Command,
    child: Child,
}

impl Node {
    async fn start(program: &OsStr, folder: &Path) -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [port, bus_port] = listeners.map(|listener| listener.local_addr().unwrap().port());
        let flags = format!(
            "--bind 127.0.0.1 --port {port} --cluster-port {bus_port} --cluster-enabled yes --cluster-node-timeout 500 \
             --cluster-config-file {port}.conf --requirepass {PASSWORD}"
        );
        let mut command = Command::new(program);
        command.args(flags.split(' ')).args(["--save", ""]).current_dir(folder).stdout(Stdio::null());
        let node = Self { port, child: command.spawn().unwrap(), command };
        eventually("the node answers", async || node.ask("ping").contains("PONG")).await;
        node
    }

    fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    fn ask(&self, words: &str) -> String {
        let mut client = Command::new("redis-cli");
        client.args(["-h", "127.0.0.1", "-p", &self.port.to_string()]).args(words.split(' '));
        String::from_utf8(client.env("REDISCLI_AUTH", PASSWORD).output().unwrap().stdout).unwrap()
    }

    fn kill(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
    }
}

#[tokio::test]
async fn redis_cluster_serves_pages_and_every_answer_keeps_its_bits_when_a_node_is_killed() {
    let Some(program) = std::env::var_os("BATON_TEST_REDIS_SERVER") else {
        return say("SKIPPED Redis Cluster: it needs ci/stores");
    };
    let (folder, mut nodes) = (tempfile::tempdir().unwrap(), Vec::new());
    for _ in 0..3 {
        nodes.push(Node::start(&program, folder.path()).await);
    }
    let addresses = Vec::from_iter(nodes.iter().map(Node::address));
    nodes[0].ask(&format!("--cluster create {} --cluster-yes", addresses.join(" ")));
    eventually("it is a cluster", async || nodes.iter().all(|it| it.ask("cluster info").contains("state:ok"))).await;

    let (rig, store) = (Rig::on_folder().await, format!("redis+cluster://:{PASSWORD}@{}", addresses[..2].join(",")));
    let flags = ["--hicache-storage", &store, "--hicache-storage-prefetch-policy", "wait_complete"];
    let worker = Process::start(rig.command("decode").args(flags)).await;
    for seed in 1..=3 {
        assert_eq!(rig.ask(&worker, seed).await, 0);
    }
    until_counted(&worker, "pages_written", 3 * PAGES).await;
    assert!(nodes.iter().all(|node| node.ask("dbsize").trim() != "0"));
    forget(&worker).await;
    assert_eq!((rig.ask(&worker, 1).await, counter(&worker, "errors").await), (TOKENS, 0));
    let report = worker.ask("/verify?storage=true", &json!({})).await;
    assert!(report["sound"] == true && report["workers"][0]["storage_objects"] == 3 * PAGES, "{report}");

    nodes[0].kill();
    forget(&worker).await;
    for seed in 1..=4 {
        assert!(rig.ask(&worker, seed).await < TOKENS);
    }
    assert!(counter(&worker, "errors").await > 0);

    nodes[0].child = nodes[0].command.spawn().unwrap();
    eventually("the store is used again", async || {
        forget(&worker).await;
        rig.ask(&worker, 5).await == TOKENS
    })
    .await;
    assert!(!worker.log().contains(PASSWORD));
    worker.assert_clean().await;
}
