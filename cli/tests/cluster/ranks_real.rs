//! SmolLM2-135M-Instruct, whose three KV heads do not divide among two ranks.
//!
//! With `BATON_TEST_GSM8K` naming GSM8K's `test.jsonl`, the prompts are its first 100 questions.

use std::path::Path;

use serde_json::{Value, json};

use crate::harness::Process;
use crate::hints_rig::served;
use crate::ranks_rig::{batched_references, expect_bits};
use crate::real_model::MODEL;

/// The questions, and a pool that holds about two of them.
fn questions() -> (Vec<String>, usize) {
    let Some(path) = std::env::var_os("BATON_TEST_GSM8K") else {
        let question =
            |crates| format!("A barge has {crates} crates of 12 lamps, and 5 lamps break. How many are left?");
        return ((3..8).map(question).collect(), 112);
    };
    let question = |line: &str| serde_json::from_str::<Value>(line).unwrap()["question"].as_str().unwrap().to_owned();
    (std::fs::read_to_string(path).unwrap().lines().take(100).map(question).collect(), 320)
}

#[tokio::test]
async fn smollm2_gives_the_same_bits_when_split_while_its_pages_are_evicted_to_l3() {
    let (questions, pool) = questions();
    let body = |question| {
        json!({
            "text": format!("Question: {question}\nThink step by step, and give the number last.\nAnswer:"),
            "sampling_params": {"max_new_tokens": 6, "temperature": 0, "ignore_eos": true},
            "return_logprob": true,
            "top_logprobs_num": 5,
        })
    };
    let requests: Vec<Value> = questions.iter().map(body).collect();
    let start = async |flags: &str| Process::serving("decode", Path::new(MODEL), flags).await;
    let references = batched_references(&*start("--threads 2").await, &requests).await;
    expect_bits(&*start("--tp-size 2").await, &requests, &references, "at TP 2").await;

    let folder = tempfile::tempdir().unwrap();
    let tiers = format!("--max-total-tokens {pool} --hicache-ratio 1 --hicache-storage '{}'", folder.path().display());
    let waits = "--max-running-requests 2 --hicache-storage-prefetch-policy wait_complete";
    let worker = start(&format!("--tp-size 2 --pp-size 2 {tiers} {waits}")).await;
    expect_bits(&worker, &requests, &references, "at TP 2 and PP 2").await;
    let replies = expect_bits(&worker, &requests, &references, "at TP 2 and PP 2, from L3").await;
    worker.assert_clean().await;
    let from_l3 = replies.iter().filter(|reply| served(reply)[2] > 0).count();
    let evicted = worker.metric("decode", "baton_evicted_pages_total").await;
    println!("{} prompts had the same bits; {from_l3} came from L3, and {evicted} pages were evicted", replies.len());
    assert!(from_l3 > 0 && evicted > replies.len() as u64);
}
