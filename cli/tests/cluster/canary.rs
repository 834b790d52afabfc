//! The canary and `baton verify` find cached pages that have gone bad, in any tier, layer and rank.

use serde_json::{Value, json};

use crate::harness::{Process, baton, bits, eventually, pid, prompt, sampled, with};
use crate::hints_rig::{served, until_held};
use crate::ranks_rig::{Faults, GEMMA, LLAMA};

/// Whether `baton verify` succeeded, and its JSON.
fn verify(cluster: &Process) -> (bool, Value) {
    let output = baton("verify --json").args(["--url", cluster.url()]).output().unwrap();
    (output.status.success(), serde_json::from_slice(&output.stdout).unwrap())
}

#[tokio::test]
async fn a_flipped_bit_in_any_layer_two_swapped_pages_and_a_stale_page_are_each_found_and_recomputed() {
    // Gemma 3 has both cache groups. Ranks 0 and 1 have its first two layers.
    let (worker, faults) = Faults::worker(GEMMA, "--hicache-ratio 1 --tp-size 2 --pp-size 2 --kv-canary none").await;
    let body = sampled(&prompt(1, 100), 4);
    let cold = bits(&worker.generate(&body).await);
    for tier in ["L1", "L2"] {
        let flips = (0..4).map(|layer| (layer, format!("flip {tier} {layer} 2"), 1, "fails its checksum"));
        let swap = (2, format!("swap {tier} 2 2 4"), 2, "belongs to another page");
        for (layer, fault, count, reason) in flips.chain([swap, (1, format!("stale {tier} 1 2"), 1, "layer 0")]) {
            until_held(&worker, &body, [96, 96, 0]).await;
            worker.assert_clean().await;
            let (sound, verdict) = verify(&worker);
            assert!(sound && verdict["workers"][0]["device_pages"] == 6 && verdict["workers"][0]["host_pages"] == 6);

            faults.inject(layer, &fault);
            let (sound, verdict) = verify(&worker);
            let found = verdict["workers"][0]["faults"].as_array().unwrap();
            let fits = |said: &Value| [tier, reason].iter().all(|part| said.as_str().unwrap().contains(part));
            assert!(!sound && found.len() == count && found.iter().all(fits), "{fault}: {verdict}");
            let reply = worker.generate(&body).await;
            assert_eq!(
                (served(&reply)[0], bits(&reply)),
                (if tier == "L1" { 32 } else { 96 }, cold.clone()),
                "{fault}"
            );

            // This makes the next fault count pages from the first again, and gives a stale page another page's bytes.
            for next in [&sampled(&prompt(2, 100), 4), &body] {
                worker.flush().await;
                worker.generate(next).await;
            }
        }
    }
}

#[tokio::test]
async fn the_default_sweep_drops_a_bad_page_while_another_request_runs_and_raise_stops_the_worker() {
    for flags in ["", "--kv-canary raise"] {
        let (mut worker, faults) = Faults::worker(LLAMA, flags).await;
        let body = sampled(&prompt(1, 100), 4);
        let cold = worker.generate(&body).await;
        worker.assert_clean().await;
        faults.inject(0, "flip L1 3 2");
        // With `raise`, the worker may stop before it has begun to reply.
        let other = worker.try_open("/generate", &with(sampled(&prompt(2, 4), 100), json!({"stream": true}))).await;
        worker.wait_for_log("a page cached in L1 is bad: in page 3 of cache group 0, the tile of layer 3").await;
        if flags.is_empty() {
            drop(other);
            let reply = worker.generate(&body).await;
            assert_eq!((served(&reply), bits(&reply)), ([32, 0, 0, 0], bits(&cold)));
            assert_eq!(worker.metric("decode", "baton_damaged_pages_total").await, 1);
            worker.assert_clean().await;
        } else {
            assert!(!worker.wait().success());
        }
    }
}

#[tokio::test]
async fn verify_scrubs_a_shared_store_once_and_fails_for_a_worker_that_does_not_answer() {
    let store = tempfile::tempdir().unwrap();
    let cluster = Process::up(&format!("--hicache-storage '{}'", store.path().display())).await;
    // One worker stores the pages first, so that no late write of the other can repair what this test damages.
    let body = sampled(&prompt(1, 100), 1);
    cluster.worker_api("prefill").await.generate(&body).await;
    let objects = || {
        let paths = std::fs::read_dir(store.path().join("baton-pages")).unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.extension().is_some_and(|extension| extension == "kv")).collect::<Vec<_>>()
    };
    eventually("the pages are stored", async || objects().len() == 6).await;
    cluster.worker_api("decode").await.generate(&body).await;
    cluster.assert_clean().await;
    let table = cluster.command("verify");
    let rows: Vec<Vec<_>> = table.lines().skip(1).map(|line| line.split_whitespace().skip(2).collect()).collect();
    assert_eq!(rows, [["6", "6", "6", "0"], ["6", "6", "-", "0"]]);

    std::fs::write(&objects()[0], "not a page").unwrap();
    cluster.command("verify --skip-storage");
    let (sound, verdict) = verify(&cluster);
    assert!(!sound && verdict["workers"][0]["faults"][0] == "damaged objects removed from L3: 1", "{verdict}");
    assert!(verify(&cluster).0);

    // An object of format version 2, under a digest that fits.
    let later = b"BATONKV\0\x02\0\0\0".as_slice();
    std::fs::write(&objects()[0], [later, blake3::hash(later).as_bytes().as_slice()].concat()).unwrap();
    let (sound, verdict) = verify(&cluster);
    assert!(sound && verdict["workers"][0]["storage_passed_over"] == 1, "{verdict}");
    assert!(cluster.command("verify").ends_with("passed over, as too new or too large: 1\n"));

    let prefill = pid(&cluster.workers().await[0]);
    Process::signal(prefill, libc::SIGSTOP);
    let (sound, verdict) = verify(&cluster);
    Process::signal(prefill, libc::SIGCONT);
    assert!(!sound && verdict["workers"][0]["faults"][0].as_str().unwrap().starts_with("not checked"), "{verdict}");
}

#[tokio::test]
async fn the_descendants_of_a_bad_page_leave_l3_with_it() {
    let store = tempfile::tempdir().unwrap();
    let flags =
        format!("--hicache-storage '{}' --hicache-storage-prefetch-policy wait_complete", store.path().display());
    let (worker, faults) = Faults::worker(LLAMA, &format!("{flags} --kv-canary none")).await;
    let (short, long) = (sampled(&prompt(1, 50), 1), sampled(&prompt(1, 100), 1));
    worker.generate(&short).await;
    until_held(&worker, &short, [48, 48, 48]).await;
    worker.assert_clean().await;
    faults.inject(0, "swap L1 0 1 2");
    assert!(!verify(&worker).0);
    until_held(&worker, &long, [16, 16, 16]).await;
    let cold = Process::worker("decode", "").await.generate(&long).await;
    assert_eq!(bits(&worker.generate(&long).await), bits(&cold));
}

#[tokio::test]
async fn verifications_that_overlap_all_end() {
    let worker = Process::worker("decode", "--page-size 1").await;
    worker.generate(&sampled(&prompt(1, 1500), 1)).await;
    let often = async || {
        for _ in 0..5 {
            assert_eq!(worker.ask("/verify", &Value::Null).await["workers"][0]["device_pages"], 1500);
        }
    };
    worker.assert_clean().await;
    tokio::join!(often(), often(), often());
}
