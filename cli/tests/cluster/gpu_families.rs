//! Each listed family with `--device cuda`. The prompts are short, because the emulator is slow.

use std::path::Path;

use serde_json::Value;

use crate::families::list::for_each_family;
use crate::gpu::gpu;
use crate::gpu_ranks::{SMALL, has_two_gpus};
use crate::harness::{Process, fixture, prompt, sampled};
use crate::reference::{Cases, check_checkpoint};
use crate::same_bits::{assert_same_bits, references};
use crate::speculation::{ALWAYS, NONE, coin_tosses};

/// In default mode. Two ranks that all-reduce compute the prompts, if there are two GPUs, and a lone one the next token.
pub async fn assert_agrees_with_transformers(model: &Path) {
    let split = if has_two_gpus("all-reduces") { "--prefill-args '--tp-size 2'" } else { "" };
    let cluster = Process::serving("up", model, &format!("{SMALL} --disaggregation-min-tokens 1 {split}")).await;
    check_checkpoint(&cluster, model, Cases::Short).await;
}

async fn check(name: &str) {
    let Some(_) = gpu(&format!("{name} on CUDA")) else { return };
    let model = fixture(name);
    assert_agrees_with_transformers(&model).await;

    let serve = async |command: &str, flags: &str| Process::serving(command, &model, &format!("{SMALL} {flags}")).await;
    // The first prompt is longer than any window or sparse selection. The second is its start.
    let requests: [Value; 2] = [sampled(&prompt(0, 70), 3), coin_tosses(&prompt(0, 18), 8)];
    let eager = "--enable-deterministic-inference --disable-cuda-graph --steps-in-flight 1";
    let references = references(&*serve("decode", &format!("{eager} {NONE}")).await, &requests).await;
    let setup = match has_two_gpus(&format!("{name} on two GPUs")) {
        true => "--prefill-args '--pp-size 2 --chunked-prefill-size 37' --decode-args '--tp-size 2 --ep-size 2'",
        false => "--prefill-args '--chunked-prefill-size 37'",
    };
    let flags = format!("--enable-deterministic-inference {ALWAYS} --speculative-num-draft-tokens 3");
    let cluster = serve("up", &format!("{flags} --disaggregation-min-tokens 1 {setup}")).await;
    assert_same_bits(&cluster, &requests, &references, setup).await;
    assert!(cluster.metric("decode", "baton_handoffs_pulled_total").await > 0);
    assert!(cluster.metric("decode", "baton_draft_tokens_total").await > 0);
}

macro_rules! tests {
    ($family:ident, $name:literal) => {
        mod $family {
            use super::*;

            #[tokio::test]
            async fn agrees_with_transformers_and_is_deterministic() {
                check($name).await;
            }
        }
    };
}

for_each_family!(tests);
