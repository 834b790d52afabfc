//! `--device cuda` on real processes. `BATON_TEST_GPU` names the GPU that must be there; `ci/with-cuda-sim` sets it.

mod shm;
mod training;

use std::io::Write;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Process, bare_command, bits, eventually, fixture, prompt, sampled, server, with};
use crate::partial_pages::assert_forks_have_cold_bits;
use crate::ranks_rig::Faults;
use crate::reference::check_tiny_model;
use crate::same_bits::{assert_same_bits, assert_same_bits_after_preemption, references};
use crate::speculation::{ALWAYS, NONE, coin_tosses, drafting_with};

/// Prints to stderr directly, because the test runner would capture `eprintln!`.
pub fn say(line: &str) {
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}

/// The GPU's name, or `None` once the test has said that it is skipped.
pub fn gpu(test: &str) -> Option<String> {
    let name = std::env::var("BATON_TEST_GPU").ok();
    if name.is_none() {
        say(&format!("SKIPPED {test}: it needs a GPU, or ci/with-cuda-sim"));
    }
    name
}

#[tokio::test]
async fn the_tiny_llama_agrees_with_transformers_across_a_handoff() {
    let Some(name) = gpu("the tiny Llama on CUDA") else { return };
    let cluster = Process::up("--device auto --disaggregation-min-tokens 1").await;
    for worker in cluster.workers().await {
        assert!(worker["device"].as_str().unwrap().contains(&name), "{worker}");
    }
    check_tiny_model(&cluster).await;
}

#[tokio::test]
async fn deterministic_mode_gives_the_same_bits_across_roles_batches_graphs_and_preemption() {
    let Some(_) = gpu("deterministic mode on CUDA") else { return };
    let ways =
        [json!({}), json!({"logprob_start_len": 3}), json!({"sampling_params": {"top_p": 0.9, "presence_penalty": 1}})];
    let request = |(at, len): (usize, usize)| with(sampled(&prompt(at as u32 % 2, len), 14), ways[at % 3].clone());
    let requests: Vec<Value> = [17, 34, 31, 2].into_iter().enumerate().map(request).collect();
    let mode = "--device cuda --enable-deterministic-inference --mem-fraction-static 0.1";
    let eager = Process::worker("decode", &format!("{mode} --disable-cuda-graph --steps-in-flight 1")).await;
    let references = references(&eager, &requests).await;
    for setup in ["--chunked-prefill-size 20", "--max-running-requests 1"] {
        let cluster = Process::up(&format!("{mode} {setup}")).await;
        assert_same_bits(&cluster, &requests, &references, setup).await;
        assert!(cluster.metric("decode", "baton_handoffs_pulled_total").await > 0, "{setup}");
    }
    let setup = "--prefill 0 --page-size 4 --max-total-tokens 64";
    let (small, faults) = Faults::start(&mut server("up", &fixture("tiny-llama3"), &format!("{mode} {setup}"))).await;
    assert_same_bits(&small, &requests, &references, setup).await;
    // In some orders of arrival those requests all fit.
    assert_same_bits_after_preemption(&small, faults, &eager, 44).await;
}

#[tokio::test]
async fn pages_evicted_from_the_gpu_come_back_from_l2_with_the_same_bits() {
    let Some(_) = gpu("L2 on CUDA") else { return };
    // Each request fills L1. The pages are computed by the worker that keeps them, or pulled by it.
    let mode = "--device cuda --enable-deterministic-inference --max-total-tokens 64 --hicache-ratio 4";
    for (setup, pulled) in [("--prefill 0", 0), ("--disaggregation-min-tokens 2", 48)] {
        let cluster = Process::up(&format!("{mode} {setup}")).await;
        let requests = [0, 1].map(|seed| sampled(&prompt(seed, 49), 8));
        let mut cold = Vec::new();
        for request in &requests {
            let reply = cluster.generate(request).await;
            assert_eq!(reply["meta_info"]["transferred_tokens"], pulled, "{setup}");
            cold.push(bits(&reply));
            let written = async || cluster.metric("decode", "baton_host_written_tokens_total").await;
            eventually("the prompt is in L2", async || written().await >= 48 * cold.len() as u64).await;
        }
        for (request, cold) in requests.iter().zip(cold) {
            let reply = cluster.generate(request).await;
            let tiers = &reply["meta_info"]["cached_tokens_details"];
            assert!(tiers["device"] == 0 && tiers["host"] == 48, "{tiers} with `{setup}`");
            assert!(bits(&reply) == cold, "{setup}");
        }
        cluster.assert_clean().await;
    }
}

#[tokio::test]
async fn a_draft_model_and_an_mtp_layer_change_no_bit_with_kv_in_8_bits_across_a_handoff() {
    let Some(_) = gpu("drafters and 8-bit KV on CUDA") else { return };
    let (llama, requests) = (fixture("tiny-llama3"), [sampled(&prompt(0, 34), 6), coin_tosses(&prompt(1, 3), 6)]);
    let mtp = format!("{ALWAYS} --speculative-algorithm standalone");
    for (model, kv_type, drafting) in
        [(&llama, "int8", drafting_with(&llama)), (&fixture("mtp/glm4_moe"), "fp8_e4m3", mtp)]
    {
        let mode = format!("{} --enable-deterministic-inference --kv-cache-dtype {kv_type}", crate::gpu_ranks::SMALL);
        let references =
            references(&*Process::serving("decode", model, &format!("{mode} {NONE}")).await, &requests).await;
        let cluster = Process::serving("up", model, &format!("{mode} {drafting} --disaggregation-min-tokens 1")).await;
        assert_same_bits(&cluster, &requests, &references, kv_type).await;
        assert!(cluster.metric("decode", "baton_draft_tokens_total").await > 0, "{kv_type}");
    }
}

fn decode_worker(device: &str) -> Command {
    let mut command = bare_command();
    command.args(["decode", "--port", "0", "--disaggregation-bootstrap-port", "0", "--device", device]);
    command.arg("--model-path").arg(fixture("tiny-llama3")).env_remove("RUST_LOG");
    command
}

#[tokio::test]
async fn without_a_gpu_auto_says_why_it_takes_the_cpu_and_cuda_says_what_to_do() {
    let worker = Process::start(decode_worker("auto").env("CUDA_VISIBLE_DEVICES", "")).await;
    worker.wait_for_log("using the CPU, because ").await;
    // No machine has this GPU, and most have no driver either.
    let said = Process::refusal("up --port 0 --device cuda --base-gpu-id 999", &fixture("tiny-llama3"));
    assert!(["install NVIDIA's driver", "CUDA_VISIBLE_DEVICES"].iter().any(|advice| said.contains(advice)), "{said}");
    assert!(!said.contains("panicked"), "{said}");
}

/// An `LD_LIBRARY_PATH` on which `libraries` have none of their functions, for as long as the folder lives.
#[cfg(target_os = "linux")]
pub fn library_path_with_useless(libraries: &[&str]) -> (tempfile::TempDir, String) {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let libc = maps.split_whitespace().find(|word| word.contains("/libc.so") || word.contains("/libc-")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    libraries.iter().for_each(|library| std::os::unix::fs::symlink(libc, folder.path().join(library)).unwrap());
    let path = format!("{}:{}", folder.path().display(), std::env::var("LD_LIBRARY_PATH").unwrap_or_default());
    (folder, path)
}

#[cfg(target_os = "linux")]
#[test]
fn a_gpu_that_cannot_be_used_is_an_error_that_says_what_to_fix_even_under_auto() {
    let Some(_) = gpu("a GPU that cannot be used") else { return };
    let cases: [(&[&str], &[&str], &str); 3] = [
        (&["libnvrtc.so.13", "libnvrtc.so.12"], &[], "`nvidia-cuda-nvrtc"),
        (&["libcublas.so.13", "libcublas.so.12"], &[], "`nvidia-cublas"),
        (&[], &["--base-gpu-id", "999"], "there is no GPU 999"),
    ];
    for (libraries, flags, advice) in cases {
        let (_folder, path) = library_path_with_useless(libraries);
        let output = decode_worker("auto").args(flags).env("LD_LIBRARY_PATH", path).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && said.contains(advice) && said.contains("--device cpu"), "{said}");
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn an_old_toolkits_unversioned_libraries_are_passed_over() {
    let Some(name) = gpu("an old toolkit") else { return };
    let (_folder, path) = library_path_with_useless(&["libnvrtc.so", "libcublas.so"]);
    let worker = Process::start(decode_worker("auto").env("LD_LIBRARY_PATH", path)).await;
    assert!(worker.workers().await[0]["device"].as_str().unwrap().contains(&name));
}

#[test]
fn the_kernel_benchmark_rates_every_kernel_on_each_device_and_disowns_an_emulators_rates() {
    let devices = [Some(("cpu", "CPU".to_owned())), gpu("the benchmark on CUDA").map(|name| ("cuda", name))];
    for (device, name) in devices.into_iter().flatten() {
        let bench = |flags: &[&str]| {
            let mut command = bare_command();
            let output =
                command.args(["bench", "kernels", "--small", "--device", device]).args(flags).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            String::from_utf8(output.stdout).unwrap()
        };
        let (report, table): (Value, _) = (serde_json::from_str(&bench(&["--json"])).unwrap(), bench(&[]));
        assert!(report["device"].as_str().unwrap().contains(&name), "{report}");
        let is_emulated = table.contains("stand-in");
        assert_eq!((report["warning"].is_string(), table.contains("mean nothing")), (is_emulated, is_emulated));
        let kernels = report["kernels"].as_array().unwrap();
        assert_eq!(kernels.len(), 44);
        for kernel in kernels {
            let number = |value: &Value| value.as_f64().unwrap();
            let rate = number(&kernel["share_of_memory"]) * number(&report["limits"]["bytes_per_second"]);
            assert!((rate * number(&kernel["seconds"]) / number(&kernel["bytes"]) - 1.0).abs() < 1e-9, "{kernel}");
            assert!(table.contains(kernel["name"].as_str().unwrap()), "{table}");
        }
    }
}

#[tokio::test]
async fn part_of_a_page_is_reused_with_the_same_bits() {
    let Some(_) = gpu("parts of pages on CUDA") else { return };
    assert_forks_have_cold_bits("--device cuda --enable-deterministic-inference --mem-fraction-static 0.1").await;
}
