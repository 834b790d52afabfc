//! Bits flip in L1 and L2 between requests. No answer changes, and L3 gets no page that was computed from a bad one.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::json;

use crate::harness::{Process, baton, bits, eventually, fixture, prompt, sampled};
use crate::hints_rig::served;
use crate::ranks_rig::{Faults, GEMMA, LLAMA};

/// The pages in an L3 folder, by name.
fn objects(store: &Path) -> BTreeMap<OsString, Vec<u8>> {
    let paths = std::fs::read_dir(store.join("baton-pages")).unwrap().map(|entry| entry.unwrap().path());
    let pages = paths.filter(|path| path.extension().is_some_and(|extension| extension == "kv"));
    pages.filter_map(|path| Some((path.file_name()?.to_owned(), std::fs::read(&path).ok()?))).collect()
}

/// A load of conversations, on a prefill worker and two decode workers that share an L3.
pub struct Load<'a> {
    pub model: &'a str,
    /// Flags for every worker, and for the reference.
    pub flags: &'a str,
    /// The ranks of the second decode worker. Each must hold whole pages.
    pub ranks: usize,
    pub flips: usize,
    pub conversations: usize,
    /// A conversation starts afresh once it has so many tokens.
    pub longest: usize,
    /// The most tokens in a question, and in an answer.
    pub turn: usize,
}

impl Load<'_> {
    async fn start(&self, role: &str, store: &Path, flags: &str) -> (Process, Faults) {
        let mut command = baton(&format!("{role} --port 0 --disaggregation-bootstrap-port 0 {} {flags}", self.flags));
        Faults::start(command.arg("--model-path").arg(fixture(self.model)).arg("--hicache-storage").arg(store)).await
    }

    /// Gives the number of pages that the workers found bad.
    pub async fn run(self) -> u64 {
        let [store, clean_store] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        // Small tiers keep the flips on pages that are wanted again, and pages moving. No sweep finds one first.
        let small = format!("--max-total-tokens {} --hicache-ratio 2 --kv-canary none", 2 * self.longest + 64);
        let split = format!("{small} --tp-size {}", self.ranks);
        let ((reference, _), prefill, first, second) = tokio::join!(
            self.start("decode", clean_store.path(), "--max-total-tokens 2048"),
            self.start("prefill", store.path(), &small),
            self.start("decode", store.path(), &small),
            self.start("decode", store.path(), &split),
        );
        let router = Process::router(&[&prefill.0], &[&first.0, &second.0]).await;
        let workers = [(&prefill, 1), (&first, 1), (&second, self.ranks)];
        let flipped = || workers.iter().map(|(it, _)| it.0.log().matches("flipped a bit").count()).sum::<usize>();

        let (mut rng, opening) = (SmallRng::seed_from_u64(1), prompt(0, 24));
        let (mut histories, mut turns) = (vec![opening.clone(); self.conversations], 0);
        while flipped() < self.flips {
            // A fault takes effect before the worker's next order, which is before it reads any page.
            let ((_, faults), ranks) = workers[rng.random_range(0..workers.len())];
            let (tier, page, bit) = (rng.random_range(1..=2), rng.random::<u32>(), rng.random::<u32>());
            faults.inject(rng.random_range(0..ranks), &format!("cosmic L{tier} {page} {bit}"));

            turns += 1;
            let history = &mut histories[rng.random_range(0..self.conversations)];
            history.extend(prompt(turns, rng.random_range(1..=self.turn)));
            let body = sampled(history, rng.random_range(1..=self.turn));
            let (reply, expected) = tokio::join!(router.generate(&body), reference.generate(&body));
            assert!(bits(&reply) == bits(&expected), "turn {turns} differs");
            history.extend(serde_json::from_value::<Vec<u32>>(reply["output_ids"].clone()).unwrap());
            if history.len() >= self.longest {
                history.clone_from(&opening);
            }
        }

        router.assert_clean().await;
        let stored = objects(store.path());
        let has_all = async || {
            let clean = objects(clean_store.path());
            stored.keys().all(|name| clean.contains_key(name))
        };
        eventually("the reference has stored the same pages", has_all).await;
        let clean = objects(clean_store.path());
        assert!(!stored.is_empty() && stored.iter().all(|(name, bytes)| clean[name] == *bytes), "L3 has a wrong page");
        let mut found = 0;
        for role in ["prefill", "decode"] {
            found += router.metric(role, "baton_damaged_pages_total").await;
        }
        println!("{} flips in {turns} turns, {found} found; {} pages in L3", flipped(), stored.len());
        found
    }
}

async fn on_the_cpu(model: &str, flags: &str, ranks: usize) {
    let (flips, flags) = (1000, &format!("--device cpu --threads 1 {flags}"));
    let found = Load { model, flags, ranks, flips, conversations: 4, longest: 160, turn: 24 }.run().await;
    assert!(found as usize >= flips / 10, "only {found} of the flips were in pages that were used again");
}

#[tokio::test]
async fn flipped_bits_change_no_answer_and_no_stored_page_when_parts_of_pages_are_reused() {
    on_the_cpu(LLAMA, "--enable-partial-page-reuse", 1).await;
}

#[tokio::test]
async fn flipped_bits_change_no_answer_and_no_stored_page_with_windows_and_ranks() {
    on_the_cpu(GEMMA, "", 2).await;
}

#[tokio::test]
async fn flipped_bits_change_no_answer_and_no_stored_page_with_latents_and_an_indexers_keys() {
    let (model, flags) = ("tiny-deepseek_v32", "--device cpu --threads 1");
    let found = Load { model, flags, ranks: 2, flips: 150, conversations: 4, longest: 160, turn: 24 }.run().await;
    assert!(found > 0, "no flip was in a page that was used again");
}

#[tokio::test]
async fn prompts_that_extend_a_bad_prefix_are_answered_rightly_under_default_settings() {
    let ((worker, faults), cold) = tokio::join!(Faults::worker(LLAMA, ""), Process::worker("decode", ""));
    let prefix = prompt(1, 64);
    worker.generate(&sampled(&prefix, 1)).await;
    faults.inject(0, "flip L1 0 1");
    for seed in 2..8 {
        let body = sampled(&[prefix.clone(), prompt(seed, 20)].concat(), 4);
        let reply = worker.generate(&body).await;
        assert_eq!(bits(&reply), bits(&cold.generate(&body).await));
        assert_eq!(served(&reply), [if seed == 2 { 16 } else { 64 }, 0, 0, 0]);
    }
    assert_eq!(worker.metric("decode", "baton_damaged_pages_total").await, 1);
    assert_eq!(worker.ask("/verify", &json!({})).await["sound"], true);
}
