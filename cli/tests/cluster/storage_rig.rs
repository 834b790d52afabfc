//! Workers on one L3 store, and a cold unified worker whose answers theirs must equal.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

pub use self::stores::{Kind, State, Store, disk_use};
use crate::harness::{Api, Process, bare_command, bits, eventually, fixture, prompt, sampled, with};

#[path = "../../../storage/tests/storage/stores.rs"]
mod stores;

pub const PAGE: u64 = 16;
/// The whole pages in a prompt and its answer. The answer fills no further one.
pub const PAGES: u64 = 12;
pub const TOKENS: u64 = PAGES * PAGE;

pub struct Rig {
    pub store: Store,
    model: PathBuf,
    cold: Process,
}

impl Rig {
    pub async fn new(store: Store) -> Self {
        Self::serving(store, &fixture("tiny-llama3")).await
    }

    pub async fn serving(store: Store, model: &Path) -> Self {
        Self { store, model: model.to_owned(), cold: Process::serving("decode", model, "").await }
    }

    pub async fn on_folder() -> Self {
        Self::new(Store::new(Kind::Folder).unwrap()).await
    }

    /// `baton COMMAND` with no store. It has none of this process's S3 settings, only the store's.
    pub fn command(&self, name: &str) -> Command {
        let mut command = bare_command();
        command.arg(name).args("--port 0 --device cpu --threads 1 --disaggregation-bootstrap-port 0".split(' '));
        command.arg("--model-path").arg(&self.model);
        for (variable, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("AWS_")) {
            command.env_remove(variable);
        }
        command.env_remove("BATON_CLUSTER_SECRET").env_remove("RUST_LOG").env("NO_PROXY", "127.0.0.1");
        command.envs(self.store.variables());
        command
    }

    /// `baton COMMAND` on the store. Unless `flags` say otherwise it waits for the store, so a busy machine causes no miss.
    pub async fn start(&self, name: &str, flags: &str) -> Process {
        let mut command = self.command(name);
        command.args(["--hicache-storage", &self.store.address()]).args(flags.split_whitespace());
        if !flags.contains("prefetch-policy") {
            command.args(["--hicache-storage-prefetch-policy", "wait_complete"]);
        }
        Process::start(&mut command).await
    }

    /// A unified worker on the store.
    pub async fn worker(&self, flags: &str) -> Process {
        self.start("decode", flags).await
    }

    pub fn salt(&self) -> String {
        format!("pepper-{}", self.store.name().to_uppercase())
    }

    pub fn body(&self, seed: u32, prompt_tokens: u64) -> Value {
        with(sampled(&prompt(seed, prompt_tokens as usize), 4), json!({"cache_salt": self.salt()}))
    }

    /// Sends a prompt of [`PAGES`] pages and a bit, and gives the tokens that L3 served.
    pub async fn ask(&self, server: &Api, seed: u32) -> u64 {
        self.reply(server, seed, TOKENS + 8).await["meta_info"]["cached_tokens_details"]["storage"].as_u64().unwrap()
    }

    /// A reply that has the bits of a cold worker's.
    pub async fn reply(&self, server: &Api, seed: u32, prompt_tokens: u64) -> Value {
        let body = self.body(seed, prompt_tokens);
        let reply = server.generate(&body).await;
        // A key of its own leaves it nothing to reuse.
        let key = format!("{:?}", std::time::Instant::now());
        let cold = self.cold.generate(&with(body, json!({"extra_key": key}))).await;
        assert_eq!((bits(&reply), &cold["meta_info"]["cached_tokens"]), (bits(&cold), &json!(0)));
        reply
    }

    /// Has a worker compute the prompts of `seeds` and store them, and then stops it.
    pub async fn warm(&self, seeds: impl IntoIterator<Item = u32>) {
        let (worker, mut pages) = (self.worker("").await, 0);
        for seed in seeds {
            assert_eq!(self.ask(&worker, seed).await, 0);
            pages += PAGES;
            until_counted(&worker, "pages_written", pages).await;
        }
    }
}

/// A unified worker's `baton_storage_NAME_total`.
pub async fn counter(worker: &Api, name: &str) -> u64 {
    worker.metric("decode", &format!("baton_storage_{name}_total")).await
}

pub async fn until_counted(worker: &Api, name: &str, at_least: u64) {
    eventually(&format!("{name} is {at_least}"), async || counter(worker, name).await >= at_least).await;
}

/// Empties L1 and L2.
pub async fn forget(worker: &Api) {
    worker.assert_clean().await;
    worker.flush().await;
}
