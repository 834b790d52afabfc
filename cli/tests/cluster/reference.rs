//! Answers against those of transformers in float32, through a hand-off between real processes.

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

    /// For scale, transformers itself in bf16 is off by 0.024 on average and 0.26 at worst.
    pub fn assert_within_tolerance(&self) {
        let (mean, worst) =
            (self.0.iter().sum::<f64>() / self.0.len() as f64, self.0.iter().copied().fold(0.0, f64::max));
        println!("{} logprobs differ by {mean:.4} on average and {worst:.4} at worst", self.0.len());
        assert!(mean <= 0.04 && worst <= 0.35, "mean {mean}, worst {worst}");
    }
}

/// `cluster` serves the tiny model, and hands off any prompt of two tokens or more.
pub async fn check_tiny_model(cluster: &Api) {
    check_fixture(cluster, "tiny-llama3").await;
}

/// The same for a cluster that serves the fixture `model`.
pub async fn check_fixture(cluster: &Api, model: &str) {
    let mut errors = Errors::default();
    for case in read_json(&fixture(model).join("reference.json"))["cases"].as_array().unwrap() {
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
    errors.assert_within_tolerance();
    cluster.assert_clean().await;
}
