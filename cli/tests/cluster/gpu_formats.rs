//! Each quantized format with `--device cuda`.

use baton_fixtures::Gguf;
use serde_json::json;

use crate::families::list::for_each_format;
use crate::gpu::gpu;
use crate::gpu_families::assert_agrees_with_transformers;
use crate::gpu_ranks::{SMALL, has_two_gpus};
use crate::harness::{Process, fixture, prompt, sampled, with};

macro_rules! tests {
    ($format:ident, $name:literal) => {
        #[tokio::test]
        async fn $format() {
            let Some(_) = gpu(concat!($name, " on CUDA")) else { return };
            assert_agrees_with_transformers(&fixture($name)).await;
        }
    };
}

for_each_format!(tests);

/// The file has a matrix of every type. No reference has its logprobs, so the CPU's stand in.
#[tokio::test]
async fn gguf() {
    let Some(_) = gpu("GGUF on CUDA") else { return };
    let folder = tempfile::tempdir().unwrap();
    let file = Gguf::converted("tiny-llama3").quantized(0).write(folder.path(), "model.gguf");
    let logprobs = async |flags: &str| {
        let request = with(sampled(&prompt(0, 40), 1), json!({"logprob_start_len": 0}));
        let reply = Process::serving("decode", &file, flags).await.generate(&request).await;
        let scored = &reply["meta_info"]["input_token_logprobs"].as_array().unwrap()[1..];
        Vec::from_iter(scored.iter().map(|it| it[0].as_f64().unwrap()))
    };
    let split = format!("{SMALL} --tp-size {}", 1 + usize::from(has_two_gpus("GGUF on two GPUs")));
    let (on_cpu, on_gpu) = (logprobs("--device cpu").await, logprobs(&split).await);
    let mean = on_cpu.iter().zip(&on_gpu).map(|(cpu, gpu)| (cpu - gpu).abs()).sum::<f64>() / 39.0;
    assert!(on_gpu.len() == 39 && mean < 0.04, "the logprobs differ by {mean} on average");
}
