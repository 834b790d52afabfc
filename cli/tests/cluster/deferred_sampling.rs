//! Penalties and grammars in overlapped steps, whose sampling parameters reach the ranks while the forward pass runs.

use serde_json::{Value, json};

use crate::harness::{Process, prompt, sampled, with};
use crate::ranks_rig::expect_bits;
use crate::same_bits::references;

fn requests() -> Vec<Value> {
    let regex = json!({"regex": "[a-f]{4}-[0-9]{4}"});
    let params =
        [json!({}), json!({"repetition_penalty": 1.5}), regex.clone(), with(regex, json!({"presence_penalty": 2}))];
    let request = |(seed, params)| with(sampled(&prompt(seed, 12), 10), json!({"sampling_params": params}));
    (1..).zip(params).map(request).collect()
}

pub async fn assert_same_bits_when_overlapped(flags: &str, setups: &[&str]) {
    let (lone, requests) = (Process::worker("decode", &format!("{flags} --steps-in-flight 1")).await, requests());
    let references = references(&lone, &requests).await;
    for setup in setups {
        let worker = Process::worker("decode", &format!("{flags} {setup}")).await;
        let replies = expect_bits(&worker, &requests, &references, setup).await;
        for text in replies[2..].iter().map(|reply| reply["text"].as_str().unwrap()) {
            let (letters, digits) = text.split_once('-').unwrap();
            assert!(letters.chars().all(|it| ('a'..='f').contains(&it)) && digits.parse::<u32>().is_ok(), "{text}");
        }
        worker.assert_clean().await;
    }
}

#[tokio::test]
async fn on_the_cpu_overlapped_steps_give_the_bits_of_one_step_at_a_time() {
    assert_same_bits_when_overlapped("", &["--steps-in-flight 2", "--steps-in-flight 2 --tp-size 2", "--pp-size 2"])
        .await;
}
