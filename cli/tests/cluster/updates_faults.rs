//! Workers and routers that die in the middle of an update.

use baton_fixtures::{PROJECTIONS, SeededLora};
use serde_json::{Value, json};

use crate::harness::{Api, Process, eventually, prompt, sampled, with};
use crate::updates_rig::{Switches, UPDATE, Versions, assert_same, call, version_of};

/// A worker that can be held in its loading, and started again at its address.
struct Worker {
    role: &'static str,
    switches: Switches,
    process: Process,
}

impl Worker {
    async fn start(role: &'static str, versions: &Versions) -> Self {
        let switches = Switches::new();
        Self { role, process: switches.serving(role, &versions.paths[0], "").await, switches }
    }

    async fn restart(&mut self, versions: &Versions) {
        self.process.wait();
        let port = format!("--port {}", self.process.url().rsplit(':').next().unwrap());
        self.process = self.switches.serving(self.role, &versions.paths[0], &port).await;
    }

    fn signal(&self, signal: libc::c_int) {
        Process::signal(self.process.pid(), signal);
    }

    async fn version(&self) -> Value {
        self.process.workers().await[0]["weight_version"].clone()
    }
}

/// A prefill worker and two decode workers, behind two routers.
struct Rig {
    versions: Versions,
    references: Vec<Vec<Value>>,
    workers: [Worker; 3],
    routers: [Process; 2],
}

fn body() -> Value {
    sampled(&prompt(3, 60), 12)
}

impl Rig {
    async fn start() -> Self {
        let versions = Versions::of("tiny-llama3", 3);
        let start = |role| Worker::start(role, &versions);
        let workers: [Worker; 3] = tokio::join!(start("prefill"), start("decode"), start("decode")).into();
        let routers = [router(&workers).await, router(&workers).await];
        Self { references: versions.references("", &[body()]).await, versions, workers, routers }
    }

    /// Begins an update through the first router, and returns once `held` is loading and the others have loaded.
    async fn begin(&self, version: usize, held: usize) -> tokio::task::JoinHandle<Option<Value>> {
        self.workers[held].switches.set("hold", true);
        let (client, body) = (Api::new(self.routers[0].url().into()), self.versions.body(version));
        let update = tokio::spawn(async move { client.try_open(UPDATE, &body).await.ok()?.json().await.ok() });
        let read = format!("read {:?}", self.versions.paths[version]);
        for (at, worker) in self.workers.iter().enumerate() {
            worker.process.wait_for_log(if at == held { "injected fault: hold" } else { &read }).await;
        }
        update
    }

    /// Checks that `router` gives only answers of `version` until every worker is on it, and afterwards.
    async fn assert_ends_on(&self, router: &Api, version: usize) {
        eventually("every worker is on one version", async || {
            let is_there = |it: &Value| it["healthy"] == true && it["weight_version"] == *version.to_string();
            let is_settled = router.workers().await.iter().all(is_there);
            let reply = router.generate(&body()).await;
            assert_eq!(version_of(&reply), version);
            assert_same(&reply, &self.references[version][0]);
            is_settled
        })
        .await;
    }
}

async fn router(workers: &[Worker; 3]) -> Process {
    Process::router(&[&workers[0].process], &[&workers[1].process, &workers[2].process]).await
}

#[tokio::test]
async fn a_worker_that_dies_at_any_stage_of_an_update_comes_back_on_the_new_weights() {
    for (stage, victim) in
        [("before", 1), ("loading", 0), ("loading", 1), ("prepared", 0), ("committing", 1), ("after", 0)]
    {
        let mut rig = Rig::start().await;
        match stage {
            "before" | "after" => {
                (stage == "before").then(|| rig.workers[victim].signal(libc::SIGKILL));
                rig.versions.update(&rig.routers[0], 1).await;
                (stage == "after").then(|| rig.workers[victim].signal(libc::SIGKILL));
            }
            _ => {
                let held = if stage == "loading" { victim } else { 2 };
                let update = rig.begin(1, held).await;
                rig.workers[victim].signal(if stage == "committing" { libc::SIGSTOP } else { libc::SIGKILL });
                rig.workers[held].switches.set("hold", false);
                if stage == "committing" {
                    eventually("prefill has committed", async || rig.workers[0].version().await == "1").await;
                    rig.workers[victim].signal(libc::SIGKILL);
                }
                assert_eq!(update.await.unwrap().unwrap()["success"], true, "{stage}");
            }
        }
        rig.workers[victim].restart(&rig.versions).await;
        for router in &rig.routers {
            rig.assert_ends_on(router, 1).await;
        }
    }
}

#[tokio::test]
async fn another_router_finishes_an_update_that_any_worker_has_committed_and_no_other() {
    let mut rig = Rig::start().await;
    let update = rig.begin(1, 2).await;
    let (status, refusal) = rig.routers[1].post(UPDATE, &rig.versions.body(2)).await;
    assert!(
        status == 400 && refusal["message"].as_str().unwrap().contains("another change is in progress"),
        "{refusal}"
    );
    Process::signal(rig.routers[0].pid(), libc::SIGKILL);
    assert_eq!(update.await.unwrap(), None);
    rig.workers[2].switches.set("hold", false);
    let relabel = json!({"new_version": "0"});
    eventually("the reservations end", async || rig.routers[1].post("/update_weight_version", &relabel).await.0 == 200)
        .await;
    rig.assert_ends_on(&rig.routers[1], 0).await;

    // The prefill worker has no room for both sets, so its commit is held in a second loading.
    rig.routers[0] = router(&rig.workers).await;
    rig.workers[0].switches.set("cramped", true);
    rig.workers[1].switches.set("hold", true);
    let (client, body) = (Api::new(rig.routers[0].url().into()), rig.versions.body(2));
    let update = tokio::spawn(async move { client.try_open(UPDATE, &body).await.is_ok() });
    rig.workers[0].process.wait_for_log(&format!("read {:?}", rig.versions.paths[2])).await;
    rig.workers[0].switches.set("hold", true);
    rig.workers[1].switches.set("hold", false);
    rig.workers[0].process.wait_for_log("injected fault: hold").await;
    Process::signal(rig.routers[0].pid(), libc::SIGKILL);
    assert!(!update.await.unwrap());
    rig.workers[0].switches.set("hold", false);
    for worker in &rig.workers {
        eventually("it has caught up", async || worker.version().await == "2").await;
    }
    rig.assert_ends_on(&rig.routers[1], 2).await;
}

#[tokio::test]
async fn a_worker_that_cannot_load_the_clusters_weights_serves_nothing_until_the_next_update() {
    let mut rig = Rig::start().await;
    rig.versions.update(&rig.routers[0], 1).await;
    call(&rig.routers[0], "/pause_generation", json!({})).await;
    std::fs::copy(rig.versions.paths[2].join("model.safetensors"), rig.versions.paths[1].join("model.safetensors"))
        .unwrap();
    rig.workers[1].signal(libc::SIGKILL);
    rig.workers[1].restart(&rig.versions).await;
    let is_out =
        |it: &Value| it["healthy"] == false && it["error"].as_str().unwrap().contains("are not those that were loaded");
    eventually("it says why", async || is_out(&rig.routers[0].workers().await[1])).await;
    rig.versions.update(&rig.routers[1], 2).await;
    eventually("it is paused too", async || rig.routers[0].workers().await[1]["paused"] == true).await;
    rig.routers[0].wait_for_workers().await;
    call(&rig.routers[0], "/continue_generation", json!({})).await;
    rig.assert_ends_on(&rig.routers[0], 2).await;
}

#[tokio::test]
async fn a_worker_that_cannot_catch_up_serves_nothing_until_a_change_mends_that_and_then_lacks_nothing() {
    let (versions, folder) = (Versions::of("tiny-llama3", 3), tempfile::tempdir().unwrap());
    SeededLora::new(1, 8, PROJECTIONS).write(&versions.paths[0], folder.path());
    let mut worker = Worker::start("decode", &versions).await;
    let router = Process::router(&[], &[&worker.process]).await;
    versions.update(&router, 1).await;
    call(&router, "/load_lora_adapter", json!({"lora_name": "poet", "lora_path": folder.path()})).await;
    worker.signal(libc::SIGKILL);
    std::fs::remove_dir_all(&versions.paths[1]).unwrap();
    worker.restart(&versions).await;

    let succeeds = async |route: &str, body: Value| {
        eventually("the change is made", async || router.post(route, &body).await.0 == 200).await;
    };
    succeeds("/continue_generation", json!({})).await;
    assert_eq!(router.workers().await[0]["healthy"], false);
    succeeds(UPDATE, versions.body(2)).await;
    assert_eq!(version_of(&router.generate(&with(body(), json!({"lora_path": "poet"}))).await), 2);
}
