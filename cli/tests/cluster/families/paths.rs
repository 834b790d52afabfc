//! One model's bits on every path, against those of each request alone on a cold unified worker with no drafts.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Api, Process, bits, eventually, pid, prompt, sampled, server, with};
use crate::hints_rig::{TestNamespace, control, held, hinted, served};
use crate::ranks_rig::Faults;
use crate::same_bits::{assert_same_bits, assert_same_bits_after_preemption, references};
use crate::speculation::{ALWAYS, NONE, assert_some_drafts_were_right_and_some_wrong, coin_tosses};
use crate::survival_rig::{answer, busy_decoder, moves, open, read};

/// A checkpoint, and flags that every worker gets.
#[derive(Clone, Copy)]
struct Served<'a>(&'a Path, &'a str);

impl Served<'_> {
    fn server(self, command: &str, flags: &str) -> Command {
        server(command, self.0, &format!("{} {flags}", self.1))
    }

    async fn start(self, command: &str, flags: &str) -> Process {
        Process::start(&mut self.server(command, flags)).await
    }
}

/// Every worker gets `flags`.
pub async fn check(model: &Path, flags: &str) {
    let model = Served(model, flags);
    let unified = model.start("decode", NONE).await;
    tokio::join!(preemption(model, &unified), tiers(model, &unified), death(model, &unified));
    batches_chunks_and_splits(model, &unified).await;
}

async fn batches_chunks_and_splits(model: Served<'_>, unified: &Api) {
    // Lengths on both sides of a page, a window and a sparse selection. The second prompt starts with the first.
    let mut requests = [(0, 49), (0, 100), (1, 16), (2, 1)].map(|(seed, len)| sampled(&prompt(seed, len), 6)).to_vec();
    requests.push(with(sampled(&prompt(3, 40), 2), json!({"logprob_start_len": 0})));
    requests.push(coin_tosses(&prompt(4, 50), 40));
    requests.push(with(coin_tosses(&prompt(4, 3), 20), json!({"sampling_params": {"temperature": 0}})));
    let references = references(unified, &requests).await;
    unified.flush().await;
    assert_same_bits(unified, &requests, &references, "one batch").await;
    for setup in [
        "--prefill-args '--tp-size 2 --chunked-prefill-size 37' --decode-args '--pp-size 2'",
        "--prefill-args '--pp-size 2 --chunked-prefill-size 1' --decode-args '--tp-size 2 --ep-size 2'",
    ] {
        let cluster = model.start("up", &format!("--disaggregation-min-tokens 1 {ALWAYS} {setup}")).await;
        assert_same_bits(&cluster, &requests, &references, setup).await;
        assert!(cluster.metric("decode", "baton_handoffs_pulled_total").await > 0, "{setup}");
        assert_some_drafts_were_right_and_some_wrong(&cluster).await;
        assert_scoring_repeats_a_rollout(&cluster).await;
    }
}

/// An answer that is sent back within a prompt gets the logprobs that it was sampled with.
async fn assert_scoring_repeats_a_rollout(cluster: &Api) {
    let (start, len) = (prompt(8, 21), 30);
    let rollout = cluster.generate(&sampled(&start, len)).await;
    let answer: Vec<u32> = serde_json::from_value(rollout["output_ids"].clone()).unwrap();
    let scoring = with(sampled(&[&start[..], &answer].concat(), 0), json!({"logprob_start_len": 0}));
    let scored = cluster.generate(&scoring).await;
    for kind in ["token", "top"] {
        let scores = &scored["meta_info"][format!("input_{kind}_logprobs")].as_array().unwrap()[start.len()..];
        assert_eq!(json!(scores), rollout["meta_info"][format!("output_{kind}_logprobs")]);
        assert_eq!(scores.len(), len);
    }
}

async fn preemption(model: Served<'_>, unified: &Api) {
    let (small, faults) = Faults::start(&mut model.server("decode", "--max-total-tokens 128")).await;
    assert_same_bits_after_preemption(&small, faults, unified, 90).await;
}

/// A TP 2 worker computes a prompt. It then comes from that worker as a peer, from its L2, and from L3.
async fn tiers(model: Served<'_>, unified: &Api) {
    const WHOLE_PAGES: u64 = 96;
    let store = tempfile::tempdir().unwrap();
    let l3 = format!("--hicache-storage '{}' --hicache-storage-prefetch-policy wait_complete", store.path().display());
    let start = async |flags: String| model.start("decode", &flags).await;
    let (first, fresh, second) = tokio::join!(
        start(format!("{l3} --max-total-tokens 256 --hicache-ratio 4 --tp-size 2")),
        start("--pp-size 2".into()),
        start(l3.clone()),
    );
    let (space, document) = (TestNamespace("tenant-A", ""), prompt(5, 100));
    let body = space.body(&document);
    let cold = bits(&unified.generate(&body).await);
    let expect = async |worker: &Api, body: &Value, tier: Option<usize>| {
        let reply = worker.generate(body).await;
        assert_eq!(served(&reply), [0, 1, 2, 3].map(|at| if Some(at) == tier { WHOLE_PAGES } else { 0 }));
        assert!(bits(&reply) == cold, "the answer differs with a hit in tier {tier:?} of L1, L2, L3 and a peer");
        worker.assert_clean().await;
    };
    let until_stored = async |worker: &Api, tier: usize| {
        eventually(&format!("L{} has the prompt", tier + 1), async || held(worker, &body).await[tier] == WHOLE_PAGES)
            .await;
    };

    expect(&first, &body, None).await;
    until_stored(&first, 1).await;
    until_stored(&second, 2).await;
    expect(&fresh, &hinted(&body, &control(&first).await, &space.default_ids(&document)), Some(3)).await;
    expect(&second, &body, Some(2)).await;
    // This needs all of L1.
    first.generate(&sampled(&prompt(6, 252), 4)).await;
    expect(&first, &body, Some(1)).await;
}

/// A stream's worker is killed, and another finishes the stream.
async fn death(model: Served<'_>, unified: &Api) {
    let body = json!({"prompt": prompt(7, 40), "seed": 5, "max_tokens": 300, "ignore_eos": true, "logprobs": 1, "stream": true});
    let (cluster, faults) = Faults::start(&mut model.server("up", &format!("--prefill 0 --decode 2 {ALWAYS}"))).await;
    let reference = answer(unified, &body).await.unwrap();
    faults.throttle();
    let stream = open(&cluster, &body).await;
    let kill = async {
        eventually("it has begun", async || cluster.metric("decode", "baton_sampled_tokens_total").await >= 4).await;
        Process::signal(pid(&busy_decoder(&cluster).await), libc::SIGKILL);
        drop(faults);
    };
    assert!(tokio::join!(read(stream, &body), kill).0.unwrap() == reference, "an answer that moved differs");
    assert!(moves(&cluster, "lost").await > 0);
}
