//! Hand-offs over RDMA, and what happens where there is none. `ci/rdma` runs both halves.

use std::io::Write;

use baton_transfer::rdma::{RdmaOptions, RdmaTransport};

use crate::harness::{Api, Process, bits, eventually, fixture, prompt, sampled};
use crate::ranks_rig::Faults;
use crate::sidecars::assert_sidecars_move_over;

/// Why this build cannot use RDMA on this machine.
fn obstacle() -> Option<String> {
    RdmaTransport::probe(&RdmaOptions::default()).err().map(|error| error.to_string())
}

fn skip(why: &str) {
    // This bypasses the test runner's capture.
    let _ = writeln!(std::io::stderr(), "SKIPPED {}: {why}", std::thread::current().name().unwrap_or_default());
}

/// The transports that `decode` has read through. Every read must have succeeded.
pub async fn transports_used(decode: &Api) -> Vec<&'static str> {
    let metrics = decode.get("/metrics").await.1;
    let counts =
        || metrics.lines().filter(|line| line.starts_with("baton_transfer_reads_total{") && !line.ends_with(" 0"));
    assert!(counts().all(|line| line.contains("outcome=\"ok\"")), "{metrics}");
    let is_used = |name: &&str| counts().any(|line| line.contains(&format!("transport=\"{name}\"")));
    ["shm", "rdma", "tcp", "quic"].into_iter().filter(is_used).collect()
}

/// Hands a prompt from `prefill` to `decode`, and compares the answer with one that `decode` computes alone. It is two
/// pages and a part, and no more, because the emulator that has the RDMA device is very slow at arithmetic.
pub async fn assert_hands_off(prefill: &Process, decode: &Process, seed: u32) {
    let (router, body) = (Process::router(&[prefill], &[decode]).await, sampled(&prompt(seed, 40), 8));
    let handed = router.generate(&body).await;
    assert_eq!(handed["meta_info"]["transferred_tokens"], 39);
    router.assert_clean().await;
    decode.flush().await;
    let unified = decode.generate(&body).await;
    assert_eq!(
        (&unified["meta_info"]["transferred_tokens"], &unified["meta_info"]["cached_tokens"]),
        (&0.into(), &0.into())
    );
    assert_eq!(bits(&handed), bits(&unified));
}

fn doctor() -> String {
    let output = std::process::Command::new(env!("CARGO_BIN_EXE_baton")).arg("doctor").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A small pool, because RDMA pins all of it.
const SMALL: &str = "--max-total-tokens 2048";

/// Whether there is RDMA. If not, the test has said that it is skipped.
fn has_verbs() -> bool {
    let Some(why) = obstacle() else { return true };
    assert!(std::env::var_os("BATON_TEST_RDMA").is_none(), "RDMA was promised, but {why}");
    skip(&why);
    false
}

#[tokio::test]
async fn over_verbs_sidecar_state_goes_with_its_pages() {
    if has_verbs() {
        assert_sidecars_move_over("rdma", ["", ""]).await;
    }
}

#[tokio::test]
async fn over_verbs_a_pool_that_was_released_is_registered_afresh() {
    if !has_verbs() {
        return;
    }
    let flags = format!("{SMALL} --transport rdma");
    let (prefill, decode) = (Process::worker("prefill", &flags).await, Process::worker("decode", &flags).await);
    assert_hands_off(&prefill, &decode, 1).await;
    for route in ["/release_memory_occupation", "/resume_memory_occupation"] {
        for worker in [&prefill, &decode] {
            worker.ask(route, &serde_json::json!({"tags": ["kv_cache"]})).await;
        }
    }
    assert_hands_off(&prefill, &decode, 2).await;
    assert_eq!(transports_used(&decode).await, ["rdma"]);
}

#[tokio::test]
async fn over_verbs_a_handoff_has_the_bits_of_one_engine_and_auto_prefers_them() {
    if !has_verbs() {
        return;
    }
    let prefill = Process::worker("prefill", &format!("{SMALL} --transport rdma")).await;
    let decode = Process::worker("decode", SMALL).await;
    decode.wait_for_log("zero-copy").await;
    assert_hands_off(&prefill, &decode, 1).await;
    assert_eq!(transports_used(&decode).await, ["rdma"]);

    let tcp_only = Process::worker("prefill", &format!("{SMALL} --transport tcp")).await;
    assert_hands_off(&tcp_only, &decode, 2).await;
    decode.wait_for_log("it does not offer rdma").await;
    assert_eq!(transports_used(&decode).await, ["rdma", "tcp"]);

    let refusal = Process::refusal("decode --port 0 --disaggregation-ib-device absent0", &fixture("tiny-llama3"));
    assert!(refusal.contains("there is no RDMA device \"absent0\""), "{refusal}");
    let report = doctor();
    assert!(report.contains("pages can travel over"), "{report}");
}

#[tokio::test]
async fn over_verbs_a_link_that_drops_during_a_handoff_changes_no_bit_and_is_used_again_once_it_is_back() {
    // Only a guest's own link may be taken down.
    let Ok(link) = std::env::var("BATON_TEST_RDMA_LINK") else { return skip("BATON_TEST_RDMA_LINK names no link") };
    let (device, interface) = link.split_once('/').unwrap();
    let set_link = |state| {
        assert!(std::process::Command::new("ip").args(["link", "set", interface, state]).status().unwrap().success());
    };
    let flags = format!("{SMALL} --transport rdma --disaggregation-ib-device {device}");
    let (prefill, faults) = Faults::throttled("prefill", &format!("{flags} --chunked-prefill-size 16")).await;
    let decode = Process::worker("decode", &flags).await;
    let (router, body) = (Process::router(&[&prefill], &[&decode]).await, sampled(&prompt(1, 150), 8));
    let drop_link = async {
        eventually("the first pages have crossed", async || transports_used(&decode).await == ["rdma"]).await;
        faults.inject(0, "stall 2000");
        set_link("down");
    };
    let (interrupted, ()) = tokio::join!(router.generate(&body), drop_link);
    set_link("up");
    let meta = &interrupted["meta_info"];
    assert!(meta["handoff_fallback"].as_str().is_some_and(|why| why.contains("the KV link failed")), "{meta}");
    router.assert_clean().await;
    decode.flush().await;
    assert_eq!(bits(&interrupted), bits(&decode.generate(&body).await));
    assert_hands_off(&prefill, &decode, 2).await;
}

/// The GPU check runs it with a program that has RDMA, which this one may lack.
#[tokio::test]
async fn between_gpus_a_handoff_has_the_bits_of_one_engine() {
    if std::env::var_os("BATON_TEST_GPU_RDMA").is_none() {
        return skip("it needs a GPU and an RDMA device, and BATON_TEST_GPU_RDMA does not promise them");
    }
    let flags = format!("{} --enable-deterministic-inference --transport rdma", crate::gpu_ranks::SMALL);
    let prefill = Process::worker("prefill", &flags).await;
    let decode =
        Process::worker("decode", &format!("{flags} --base-gpu-id {}", baton_kernels::cuda::gpu_count() - 1)).await;
    assert_hands_off(&prefill, &decode, 1).await;
    assert_eq!(transports_used(&decode).await, ["rdma"]);
    if !decode.log().contains("zero-copy") {
        crate::gpu::say("NOT TESTED GPUDirect: the NIC cannot map the GPU's memory, so the pages were staged");
    }
}

#[tokio::test]
async fn without_verbs_auto_says_why_it_takes_tcp_and_rdma_is_refused() {
    let Some(why) = obstacle() else { return skip("this machine has RDMA") };
    let (prefill, decode) = (Process::worker("prefill", "--transport tcp").await, Process::worker("decode", "").await);
    decode.wait_for_log(&format!("KV pages travel over TCP: {why}")).await;
    assert_hands_off(&prefill, &decode, 1).await;
    assert_eq!(transports_used(&decode).await, ["tcp"]);
    let refusal = Process::refusal("decode --port 0 --transport rdma", &fixture("tiny-llama3"));
    assert!(refusal.contains(&why), "{refusal}");
    let report = doctor();
    assert!(report.contains(&why), "{report}");
}
