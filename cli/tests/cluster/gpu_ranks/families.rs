//! Each listed family with `--device cuda`. The prompts are short, because the emulator is slow.

use serde_json::Value;

use super::{SMALL, has_two_gpus};
use crate::families::list::{Cuda, for_each_family};
use crate::gpu::gpu;
use crate::harness::{Process, fixture, prompt, sampled};
use crate::reference::{Cases, check_checkpoint};
use crate::same_bits::{assert_same_bits, references};
use crate::speculation::{ALWAYS, NONE, coin_tosses};

async fn check(name: &str, cuda: Cuda) {
    let Some(_) = gpu(&format!("{name} on CUDA")) else { return };
    let model = fixture(name);
    if let Cuda::Refuses(reason) = cuda {
        let said = Process::refusal(&format!("decode --port 0 {SMALL}"), &model);
        return assert!(said.contains(reason) && !said.contains("panicked"), "{said}");
    }
    let serve = async |command: &str, flags: &str| Process::serving(command, &model, &format!("{SMALL} {flags}")).await;
    check_checkpoint(&*serve("up", "--disaggregation-min-tokens 1").await, &model, Cases::Short).await;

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
    ($family:ident, $name:literal, $cuda:expr) => {
        mod $family {
            use super::*;

            #[tokio::test]
            async fn agrees_with_transformers_and_is_deterministic() {
                check($name, $cuda).await;
            }
        }
    };
}

for_each_family!(tests);
