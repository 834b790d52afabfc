//! Ranks and the canary with `--device cuda`, on real processes.

use serde_json::{Value, json};

use crate::deferred_sampling::assert_same_bits_when_overlapped;
use crate::flips::Load;
use crate::gpu::{gpu, say};
use crate::harness::{Process, bits, eventually, fixture, prompt, sampled};
use crate::ranks_rig::{self, Faults, GEMMA, LLAMA, end_of, pids};
use crate::same_bits::{assert_same_bits, references};

pub const SMALL: &str = "--device cuda --max-total-tokens 2048 --chunked-prefill-size 256 --max-running-requests 4";

/// Whether there are two GPUs. If not, it says that the test is skipped.
pub fn has_two_gpus(test: &str) -> bool {
    let Some(_) = gpu(test) else { return false };
    let has_two = baton_kernels::cuda::gpu_count() >= 2;
    if !has_two {
        say(&format!("SKIPPED {test}: it needs two GPUs"));
    }
    has_two
}

/// Requests that are longer than Gemma's window of 40, with a shared prefix.
fn requests() -> Vec<Value> {
    [(0, 70), (0, 35), (1, 18)].map(|(seed, len)| sampled(&prompt(seed, len), 6)).to_vec()
}

#[tokio::test]
async fn the_canary_finds_nothing_on_a_sound_worker_and_finds_a_flipped_bit() {
    let Some(_) = gpu("the canary on CUDA") else { return };
    let canary = "--enable-deterministic-inference --hicache-ratio 2 --kv-canary raise --kv-canary-sweep-interval 1";
    // Mistral's first cache group has no layers.
    for model in [GEMMA, "tiny-mistral-swa"] {
        let ((worker, faults), request) = (Faults::worker(model, &format!("{SMALL} {canary}")).await, &requests()[1]);
        let cold = bits(&worker.generate(request).await);
        let metric = async |name| worker.metric("decode", name).await;
        eventually("the prompt is in L2", async || metric("baton_host_written_tokens_total").await >= 32).await;
        assert_eq!(bits(&worker.generate(request).await), cold, "{model}");
        worker.assert_clean().await;
        assert!(metric("baton_swept_pages_total").await > 0, "{model}");
        assert_eq!(metric("baton_damaged_pages_total").await, 0, "{model}");
        let verify = async || worker.post("/verify", &json!({})).await.1["workers"][0].take();
        let verdict = verify().await;
        assert!(
            verdict["faults"] == json!([]) && verdict["device_pages"] == 2 && verdict["host_pages"] == 2,
            "{verdict}"
        );

        faults.inject(0, "flip L1 3 0");
        let verdict = verify().await;
        assert!(verdict["faults"][0].as_str().is_some_and(|fault| fault.contains("checksum")), "{verdict}");
        assert_eq!(bits(&worker.generate(request).await), cold, "{model}");
    }
}

#[tokio::test]
async fn flipped_bits_change_no_answer_and_no_stored_page() {
    let Some(_) = gpu("flipped bits on CUDA") else { return };
    let flags = "--device cuda --enable-deterministic-inference --chunked-prefill-size 256 --max-running-requests 4";
    let load = Load { model: GEMMA, flags, ranks: 1, flips: 60, conversations: 1, longest: 64, turn: 6 };
    assert!(load.run().await > 0);
}

#[tokio::test]
async fn penalties_and_grammars_give_the_bits_of_one_step_at_a_time() {
    let Some(_) = gpu("late draws on CUDA") else { return };
    let flags = "--device cuda --enable-deterministic-inference --max-total-tokens 2048 --chunked-prefill-size 256";
    let setups = ["", "--disable-cuda-graph", "--tp-size 2", "--pp-size 2"];
    let setups = &setups[..if baton_kernels::cuda::gpu_count() >= 2 { 4 } else { 2 }];
    assert_same_bits_when_overlapped(&format!("{flags} --max-running-requests 4"), setups).await;
}

#[tokio::test]
async fn tp_2_and_pp_2_give_the_bits_of_a_lone_rank_on_either_side_of_a_handoff() {
    if !has_two_gpus("ranks on CUDA") {
        return;
    }
    let (mode, requests) = (format!("{SMALL} --enable-deterministic-inference --kv-canary raise"), requests());
    // Llama's ranks share out four KV heads, and Gemma's both hold its one.
    for (model, [prefill, decode]) in [(LLAMA, ["pp", "tp"]), (GEMMA, ["tp", "pp"])] {
        let references = references(&*Process::serving("decode", &fixture(model), &mode).await, &requests).await;
        let setup = format!("--prefill-args '--{prefill}-size 2' --decode-args '--{decode}-size 2'");
        let cluster = Process::serving("up", &fixture(model), &format!("{mode} {setup}")).await;
        assert_same_bits(&cluster, &requests, &references, &setup).await;
        assert!(cluster.metric("decode", "baton_handoffs_pulled_total").await > 0, "{setup}");
    }
}

#[tokio::test]
async fn a_dead_rank_ends_the_worker_though_nccl_waits_for_it() {
    if !has_two_gpus("a dead rank on CUDA") {
        return;
    }
    let mut worker = ranks_rig::worker(LLAMA, &format!("{SMALL} --tp-size 2")).await;
    let pids = pids(&worker).await;
    let mut stream = worker.open_stream("/generate", &sampled(&prompt(1, 8), 2000)).await;
    stream.chunk().await.unwrap();
    Process::signal(pids[1], libc::SIGKILL);
    let (is_success, log) = end_of(&mut worker, &pids).await;
    // The emulator prints an error only if the worker outlasts its timeout for a dead rank.
    assert!(!is_success && log.contains("rank 1 is lost") && !log.contains("cuda-sim"), "{log}");
    assert!(stream.bytes().await.is_err(), "a stream that was cut short looks whole");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn only_a_split_worker_needs_nccl_and_it_says_what_to_install_or_how_many_gpus_it_lacks() {
    if !has_two_gpus("a missing NCCL") {
        return;
    }
    let (_folder, path) = crate::gpu::library_path_with_useless(&["libnccl.so.2"]);
    let command = |flags: &str| ranks_rig::command(LLAMA, &format!("{SMALL} {flags}"));
    let lone = Process::start(command("").env("LD_LIBRARY_PATH", &path)).await;
    lone.generate(&sampled(&prompt(1, 3), 2)).await;
    let last_gpu = format!("--tp-size 2 --base-gpu-id {}", baton_kernels::cuda::gpu_count() - 1);
    for (flags, advice) in [("--pp-size 2", "`nvidia-nccl-cu13` wheel"), (&last_gpu, "need a GPU each")] {
        let output = command(flags).env("LD_LIBRARY_PATH", &path).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(advice) && !said.contains("panicked"), "{said}");
    }
}
