//! Pages between GPU workers of one host.

use std::process::Command;

use serde_json::{Value, json};

use super::{gpu, say};
use crate::harness::{Process, baton, bits, fixture, prompt};
use crate::hints_rig::{TestNamespace, control, hinted, served};
use crate::ranks_rig::{GEMMA, LLAMA};
use crate::shm::{TOKENS, hand_off, reads, request};
use crate::transfer_rig::{by, transferred};

const SMALL: &str = "--max-total-tokens 1024";

fn command(role: &str, flags: &str) -> Command {
    command_for(LLAMA, role, flags)
}

fn command_for(model: &str, role: &str, flags: &str) -> Command {
    let mode = "--device cuda --enable-deterministic-inference --chunked-prefill-size 128 --max-running-requests 2";
    let mut command = baton(&format!("{role} --port 0 --disaggregation-bootstrap-port 0 {mode} {flags} --model-path"));
    command.arg(fixture(model));
    command
}

async fn worker(role: &str, flags: &str) -> Process {
    Process::start(&mut command(role, flags)).await
}

fn is_emulated(gpu: &str) -> bool {
    gpu.contains("stand-in")
}

#[tokio::test]
async fn handoffs_fetches_and_checks_copy_no_page_to_the_host_and_a_damaged_tile_is_still_caught() {
    let Some(name) = gpu("shared memory on CUDA") else { return };
    let (folder, flags) = (tempfile::tempdir().unwrap(), format!("{SMALL} --kv-canary none"));
    let downloads = folder.path().join("downloads");
    let [mut prefill, mut decode] = ["prefill", "decode"].map(|role| command(role, &flags));
    prefill.env("BATON_SIM_DOWNLOADS", &downloads).env("BATON_FAULTS", folder.path());
    decode.env("BATON_SIM_DOWNLOADS", &downloads);
    let (prefill, decode) = tokio::join!(Process::start(&mut prefill), Process::start(&mut decode));
    let downloaded = || {
        let lengths = std::fs::read_to_string(&downloads).unwrap_or_default();
        lengths.lines().map(|len| len.parse::<u64>().unwrap()).sum::<u64>()
    };
    let at_start = downloaded();

    assert_eq!(hand_off(&prefill, &decode, 1).await, TOKENS - 1);
    let document = prompt(2, TOKENS as usize);
    let (body, ids) = (TestNamespace::NONE.body(&document), TestNamespace::NONE.default_ids(&document));
    let cold = decode.generate(&body).await;
    let fetched = prefill.generate(&hinted(&body, &control(&decode).await, &ids)).await;
    assert_eq!((served(&fetched), bits(&fetched)), ([0, 0, 0, 64], bits(&cold)));
    for worker in [&prefill, &decode] {
        worker.assert_clean().await;
        let verdict = worker.ask("/verify", &json!({})).await["workers"][0].take();
        assert!(verdict["faults"] == json!([]) && verdict["device_pages"] == 8, "{verdict}");
        assert_eq!(reads(worker).await, ["shm ok"]);
    }
    if is_emulated(&name) {
        // Sampled tokens and check results come to less than one page, and five pages were handed off.
        let (moved, downloaded) = (decode.metric("decode", "baton_handoff_bytes_total").await, downloaded() - at_start);
        assert!((1..moved / 5).contains(&downloaded), "{downloaded} bytes were downloaded, and {moved} moved");
    } else {
        say("NOT TESTED: the bytes that reach the host, which only the emulator counts");
    }

    // In a hand-off, the holder's own check would race the reader's. The fault takes effect at the order that grants
    // the page, which is the second of the four that were fetched.
    std::fs::write(folder.path().join("0"), "flip L1 2 5").unwrap();
    decode.flush().await;
    let reply = decode.generate(&hinted(&body, &control(&prefill).await, &ids)).await;
    assert_eq!((served(&reply), bits(&reply)), ([0; 4], bits(&cold)));
    assert_eq!(reads(&decode).await[0], "shm damaged");
    // The holder is told, and checks its own copy.
    prefill.wait_for_log("the tile of layer 2, head 0 fails its checksum").await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_killed_prefill_worker_is_a_miss_and_its_replacement_gets_all_its_memory() {
    let Some(name) = gpu("a killed peer on CUDA") else { return };
    // There is no room for two such pools.
    let start_prefill = async || worker("prefill", "--transport shm --mem-fraction-static 0.55 --page-size 64").await;
    let flags = format!("--transport shm --page-size 64 {SMALL}");
    let (prefill, decode) = tokio::join!(start_prefill(), worker("decode", &flags));
    let pool = async |worker: &Process| worker.workers().await[0]["pages"]["total"].as_u64().unwrap();
    let borrowed = || {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", decode.pid())).unwrap();
        maps.lines().filter(|line| line.contains(" r--s ") && line.contains("baton-sim-gpu")).count()
    };
    assert_eq!([hand_off(&prefill, &decode, 1).await, hand_off(&prefill, &decode, 2).await], [TOKENS - 1; 2]);
    decode.assert_logged("mapped the KV pool", 1).await;
    assert_eq!(borrowed(), usize::from(is_emulated(&name)));

    let (pages, orphan) = (pool(&prefill).await, by(&prefill, request(3)).await);
    drop(prefill);
    decode.wait_for_log("let go of the KV pool").await;
    assert_eq!(borrowed(), 0);
    let (prefill, missed) = tokio::join!(start_prefill(), decode.generate(&orphan));
    assert_eq!((pool(&prefill).await, transferred(&missed)), (pages, 0));
    decode.flush().await;
    let reply = decode.generate(&by(&prefill, request(3)).await).await;
    assert_eq!((transferred(&reply), bits(&reply)), (TOKENS - 1, bits(&missed)));
}

#[tokio::test]
async fn a_pool_on_a_gpu_that_is_no_peer_is_read_over_tcp() {
    let Some(name) = gpu("GPUs without peer access") else { return };
    if !is_emulated(&name) {
        return say("NOT TESTED: GPUs without peer access, which only the emulator can be told to be");
    }
    let mut decode = command("decode", &format!("{SMALL} --base-gpu-id 1"));
    let (prefill, decode) =
        tokio::join!(worker("prefill", SMALL), Process::start(decode.env("BATON_SIM_NO_PEER_ACCESS", "1")));
    assert_eq!(hand_off(&prefill, &decode, 1).await, TOKENS - 1);
    assert_eq!(reads(&decode).await, ["shm link", "tcp ok"]);
    decode.wait_for_log("over tcp, not shm: its KV pool cannot be mapped").await;
}

#[tokio::test]
async fn workers_that_are_split_differently_read_each_others_ranks_across_gpus() {
    let Some(_) = gpu("shared memory between ranks") else { return };
    if baton_kernels::cuda::gpu_count() < 2 {
        return say("NOT TESTED: shared memory between ranks, which needs two GPUs");
    }
    // Gemma has two cache groups and one KV head. Mistral's first group has no layers.
    for (model, splits) in [(LLAMA, ["tp", "pp"]), (GEMMA, ["pp", "tp"]), ("tiny-mistral-swa", ["pp", "tp"])] {
        let start = async |role, split| {
            let flags = format!("{SMALL} --transport shm --{split}-size 2");
            Process::start(&mut command_for(model, role, &flags)).await
        };
        let (prefill, decode) = tokio::join!(start("prefill", splits[0]), start("decode", splits[1]));
        assert_eq!(hand_off(&prefill, &decode, 1).await, TOKENS - 1, "{model}");
    }
}

#[test]
fn the_benchmark_hands_off_pages_of_the_8b_shape_both_ways() {
    let Some(name) = gpu("the transfer benchmark on CUDA") else { return };
    let output = baton("bench transfer --device cuda --mib 5 --rounds 1 --json").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(report["device"].as_str().unwrap().contains(&name), "{report}");
    assert_eq!(report["warning"].is_string(), is_emulated(&name));
    let (handoffs, number) = (report["handoffs"].as_array().unwrap(), |value: &Value| value.as_f64().unwrap());
    let shapes = handoffs.iter().map(|row| json!([row["transport"], row["run_bytes"], row["bytes"]]));
    let expected = [("shm", 32), ("shm", 4), ("tcp", 32), ("tcp", 4)];
    assert!(shapes.eq(expected.map(|(kind, layers)| json!([kind, layers * 8 * 8256, 2 * 256 * 8256]))), "{report}");
    for row in handoffs {
        let rate = number(&row["share_of_copy"]) * number(&report["copy_gigabytes_per_second"]) / 2.0;
        assert!((rate / number(&row["gigabytes_per_second"]) - 1.0).abs() < 1e-9, "{row}");
    }
}
