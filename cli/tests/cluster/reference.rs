//! Answers against those of transformers in float32, through a hand-off between real processes.

use std::path::Path;

use serde_json::{Value, json};

use crate::harness::{Api, fixture, read_json};

/// Logprob differences over all of a model's cases.
#[derive(Default)]
pub struct Errors(Vec<f64>);

impl Errors {
    pub fn add(&mut self, ours: &Value, theirs: &Value) {
        self.0.push((ours.as_f64().unwrap() - theirs.as_f64().unwrap()).abs());
    }

    /// Compares a reply's prompt logprobs with those of every prompt token after the first.
    pub fn add_prompt(&mut self, reply: &Value, theirs: &Value) {
        let (first, ours) = reply["meta_info"]["input_token_logprobs"].as_array().unwrap().split_first().unwrap();
        assert!(first[0].is_null());
        assert_eq!(ours.len(), theirs.as_array().unwrap().len());
        ours.iter().zip(theirs.as_array().unwrap()).for_each(|(ours, theirs)| self.add(&ours[0], theirs));
    }

    /// The mean, the 99th percentile and the largest of the differences.
    fn summary(&self) -> [f64; 3] {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let (count, place) = (sorted.len(), 0.99 * (sorted.len() - 1) as f64);
        let [below, above] = [place.floor(), place.ceil()].map(|at| sorted[at as usize]);
        let (mean, worst) = (sorted.iter().sum::<f64>() / count as f64, sorted[count - 1]);
        let p99 = below + place.fract() * (above - below);
        println!(
            "{count} logprobs differ by {mean:.4} on average, {p99:.4} at the 99th percentile and {worst:.4} at worst"
        );
        [mean, p99, worst]
    }

    /// For scale, transformers itself in bf16 is off by 0.024 on average and 0.26 at worst.
    pub fn assert_within_tolerance(&self) {
        let [mean, _, worst] = self.summary();
        assert!(mean <= 0.04 && worst <= 0.35, "mean {mean}, worst {worst}");
    }

    /// Rounding can change a top-k choice, so a model that makes such choices has no bound on the largest difference.
    fn assert_within(&self, tolerance: &Value) {
        let ([mean, p99, _], bound) = (self.summary(), |name: &str| tolerance[name].as_f64().unwrap());
        assert!(mean <= bound("mean") && p99 <= bound("p99"), "mean {mean} and p99 {p99} are not within {tolerance}");
    }
}

/// Which of a reference's cases to run.
pub enum Cases {
    All,
    /// Those of up to 130 tokens.
    Short,
}

/// `cluster` serves the tiny model, and hands off any prompt of two tokens or more.
pub async fn check_tiny_model(cluster: &Api) {
    check_checkpoint(cluster, &fixture("tiny-llama3"), Cases::All).await;
}

/// The same for a cluster that serves the checkpoint in `model`, which has a `reference.json`.
pub async fn check_checkpoint(cluster: &Api, model: &Path, cases: Cases) {
    let (reference, mut errors) = (read_json(&model.join("reference.json")), Errors::default());
    let (longest, tolerance) = match cases {
        Cases::All => (usize::MAX, reference.get("tolerance")),
        Cases::Short => (130, reference.get("short_tolerance")),
    };
    let is_wanted = |case: &&Value| case["input_ids"].as_array().unwrap().len() <= longest;
    for case in reference["cases"].as_array().unwrap().iter().filter(is_wanted) {
        let body = json!({
            "input_ids": case["input_ids"],
            "sampling_params": {"max_new_tokens": 1, "temperature": 0},
            "return_logprob": true,
            "logprob_start_len": 0,
            "top_logprobs_num": 128,
        });
        let reply = cluster.generate(&body).await;
        let meta = &reply["meta_info"];
        assert!(
            meta["transferred_tokens"] == case["input_ids"].as_array().unwrap().len() - 1,
            "{}",
            meta["handoff_fallback"]
        );
        errors.add_prompt(&reply, &case["logprobs"]);
        let next = meta["output_top_logprobs"][0].as_array().unwrap();
        assert_eq!(next.len(), 128);
        next.iter().for_each(|ours| errors.add(&ours[0], &case["next_logprobs"][ours[1].as_u64().unwrap() as usize]));
    }
    match tolerance {
        Some(tolerance) => errors.assert_within(tolerance),
        None => errors.assert_within_tolerance(),
    }
    cluster.assert_clean().await;
}
