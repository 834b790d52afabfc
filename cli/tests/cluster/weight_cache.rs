//! CPU workers on one host map one file of packed weights.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{Process, bits, eventually, fixture, pid, prompt, sampled, server, tiny_altered, tiny_copy};

const PACKED: &str = "packed the weights in";
const OWN_COPY: &str = "keeps its own copy of the weights";

fn flag(folder: &Path) -> String {
    format!("--weight-cache-dir '{}'", folder.display())
}

fn files(folder: &TempDir) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

async fn answer(server: &Process) -> Value {
    server.flush().await;
    let reply = server.generate(&sampled(&prompt(1, 40), 4)).await;
    server.assert_clean().await;
    bits(&reply)
}

/// What a worker answers from weights that it has packed for itself.
async fn unshared_answer(model: &Path, flags: &str) -> Value {
    answer(&Process::serving("decode", model, &format!("{flags} --weight-cache-size 0")).await).await
}

async fn kill_and_wait_for_decode(cluster: &Process) {
    let victim = pid(&cluster.workers().await[1]);
    Process::signal(victim, libc::SIGKILL);
    let is_back = async || cluster.workers().await.get(1).is_some_and(|it| it["pid"].is_u64() && pid(it) != victim);
    eventually("it is back", is_back).await;
    cluster.wait_for_workers().await;
}

#[tokio::test]
async fn a_cluster_packs_once_and_again_only_after_damage_which_changes_no_bit() {
    let (folder, model) = (TempDir::new().unwrap(), fixture("tiny-llama3"));
    let flags = flag(folder.path());
    let (cluster, expected) = tokio::join!(Process::up(&flags), unshared_answer(&model, ""));
    kill_and_wait_for_decode(&cluster).await;
    cluster.assert_logged("mapped the packed weights", 3).await;
    cluster.assert_logged(PACKED, 1).await;
    let [file] = &files(&folder)[..] else { panic!("{:?}", files(&folder)) };
    for worker in cluster.workers().await {
        let maps = fs::read_to_string(format!("/proc/{}/maps", pid(&worker))).unwrap();
        assert!(maps.lines().any(|line| line.contains(" r--s ") && line.ends_with(file.to_str().unwrap())), "{maps}");
    }
    assert_eq!(answer(&cluster).await, expected);

    fs::set_permissions(file, Permissions::from_mode(0o600)).unwrap();
    File::options().write(true).open(file).unwrap().write_all_at(&[0x55; 100_000], 0).unwrap();
    assert_eq!(answer(&cluster).await, expected);
    kill_and_wait_for_decode(&cluster).await;
    cluster.wait_for_log("the file is damaged").await;
    cluster.assert_logged(PACKED, 2).await;
    assert_eq!(answer(&cluster).await, expected);
}

#[tokio::test]
async fn other_weights_another_quantization_and_each_rank_get_a_file_of_their_own() {
    let (folder, model, altered) = (TempDir::new().unwrap(), fixture("tiny-llama3"), tiny_altered());
    let moved = tiny_copy();
    for (model, flags, count) in [
        (&*model, "", 1),
        (moved.path(), "--page-size 32", 1),
        (altered.path(), "", 2),
        (&model, "--quantization int4", 3),
        (&model, "--tp-size 2", 5),
    ] {
        let sharing = format!("{flags} {}", flag(folder.path()));
        let (worker, expected) =
            tokio::join!(Process::serving("decode", model, &sharing), unshared_answer(model, flags));
        assert_eq!((answer(&worker).await, files(&folder).len()), (expected, count), "{flags}");
    }
}

#[tokio::test]
async fn a_worker_serves_when_it_cannot_write_the_file() {
    let (folder, model) = (TempDir::new().unwrap(), fixture("tiny-llama3"));
    let expected = unshared_answer(&model, "").await;
    let mut limited = server("decode", &model, &flag(folder.path()));
    let limit = libc::rlimit { rlim_cur: 100 << 10, rlim_max: 100 << 10 };
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe {
        limited.pre_exec(move || {
            libc::setrlimit(libc::RLIMIT_FSIZE, &limit);
            Ok(())
        })
    };
    for (mut command, why) in [
        (limited, "File too large"),
        (
            server("decode", &model, &format!("{} --weight-cache-size 1KiB", flag(folder.path()))),
            "its limit is 1.0 KiB",
        ),
        (server("decode", &model, &flag(&model.join("config.json/weights"))), "Not a directory"),
    ] {
        let worker = Process::start(&mut command).await;
        worker.wait_for_log(OWN_COPY).await;
        assert!(worker.log().lines().any(|line| line.contains(OWN_COPY) && line.contains(why)), "{why}");
        assert_eq!((answer(&worker).await, files(&folder)), (expected.clone(), Vec::new()));
    }
}

#[test]
fn a_weight_that_is_not_finite_is_refused_by_name_and_is_never_cached() {
    const NAME: &str = "model.layers.1.mlp.down_proj.weight";
    let (folder, model) = (TempDir::new().unwrap(), tiny_copy());
    let path = model.path().join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let data = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&bytes[8..data]).unwrap();
    bytes[data + header[NAME]["data_offsets"][0].as_u64().unwrap() as usize..][..4].fill(0xff);
    fs::write(&path, bytes).unwrap();
    let said = Process::refusal(&format!("up --port 0 --device cpu {}", flag(folder.path())), model.path());
    assert!(said.contains(&format!("tensor {NAME} has a weight or a scale that is not finite")), "{said}");
    assert!(files(&folder).iter().all(|file| file.extension().unwrap() == "partial"));
}
