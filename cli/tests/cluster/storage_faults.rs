//! A storage folder that is damaged, cannot be written or fills up, and settings that are wrong.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::harness::{Process, eventually, fixture};
use crate::storage_rig::{PAGE, PAGES, Rig, TOKENS, counter, disk_use, forget, until_counted};

#[tokio::test]
async fn damaged_pages_are_computed_again_and_intact_ones_still_hit() {
    let rig = Rig::on_folder().await;
    rig.warm(0..6).await;
    let files = rig.store.files();
    let file = |seed: usize, page: usize| &files[(5 - seed) * PAGES as usize + page];
    let bytes = |seed, page| fs::read(file(seed, page)).unwrap();
    let (mut flipped, swapped) = (bytes(3, 4), [bytes(4, 5), bytes(4, 6)]);
    flipped[20_000] ^= 1;
    fs::write(file(0, 1), &bytes(0, 1)[..10_000]).unwrap();
    fs::write(file(1, 2), "").unwrap();
    fs::remove_file(file(2, 3)).unwrap();
    fs::write(file(3, 4), flipped).unwrap();
    fs::write(file(4, 5), &swapped[1]).unwrap();
    fs::write(file(4, 6), &swapped[0]).unwrap();

    let worker = rig.worker("").await;
    for (seed, intact) in (0..).zip([1, 2, 3, 4, 5, PAGES]) {
        assert_eq!(rig.ask(&worker, seed).await, intact * PAGE, "prompt {seed}");
    }
    assert_eq!(counter(&worker, "pages_damaged").await, 5);
    worker.wait_for_log("a stored page is damaged").await;
    forget(&worker).await;
    for seed in 0..6 {
        assert_eq!(rig.ask(&worker, seed).await, TOKENS, "prompt {seed} was stored again");
    }
}

fn limit_file_size(worker: &Process, bytes: libc::rlim_t) {
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the limit outlives the call, and the old one is not asked for.
    let status =
        unsafe { libc::prlimit(worker.pid() as libc::pid_t, libc::RLIMIT_FSIZE, &limit, std::ptr::null_mut()) };
    assert_eq!(status, 0);
}

#[tokio::test]
async fn a_failed_write_leaves_nothing_and_caching_resumes_when_writes_work() {
    let rig = Rig::on_folder().await;
    let worker = rig.worker("").await;
    limit_file_size(&worker, 10_000);
    assert_eq!(rig.ask(&worker, 1).await, 0);
    until_counted(&worker, "pages_dropped", PAGES).await;
    assert!(counter(&worker, "errors").await > 0);
    assert_eq!(fs::read_dir(rig.store.folder()).unwrap().count(), 1, "only the ledger is there");

    limit_file_size(&worker, libc::RLIM_INFINITY);
    forget(&worker).await;
    assert_eq!(rig.ask(&worker, 1).await, 0);
    until_counted(&worker, "pages_written", PAGES).await;
    forget(&worker).await;
    assert_eq!(rig.ask(&worker, 1).await, TOKENS);
}

/// Stops a worker whenever it is seen writing, until it is caught with the file still there.
fn stop_in_a_write(pid: u32, incoming: &std::path::Path, wanted: &AtomicBool) {
    while wanted.load(Ordering::Relaxed) {
        if incoming.exists() {
            Process::signal(pid, libc::SIGSTOP);
            if incoming.exists() {
                return;
            }
            Process::signal(pid, libc::SIGCONT);
        }
    }
}

/// Tells another thread that it is no longer wanted, even if the test fails.
struct CancelOnDrop(Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Relaxed);
    }
}

#[tokio::test]
async fn a_worker_that_is_killed_in_a_write_leaves_no_partial_page() {
    let rig = Rig::on_folder().await;
    let (victim, wanted, mut seed) = (rig.worker("").await, CancelOnDrop(Arc::new(true.into())), 0);
    let incoming = rig.store.folder().join("incoming");
    let (pid, path, flag) = (victim.pid(), incoming.clone(), wanted.0.clone());
    let load = eventually("the worker is caught in a write", async || {
        seed += 1;
        victim.generate(&rig.body(seed, TOKENS + 8)).await.is_null()
    });
    tokio::select! {
        stopped = tokio::task::spawn_blocking(move || stop_in_a_write(pid, &path, &flag)) => stopped.unwrap(),
        () = load => unreachable!("a reply is never null"),
    }
    drop(victim);
    assert!(incoming.exists());

    let worker = rig.worker("").await;
    assert!(!incoming.exists());
    let (last, mut served) = (seed.saturating_sub(3).max(1)..=seed, 0);
    for seed in last.clone() {
        served += rig.ask(&worker, seed).await;
    }
    assert!(served < last.clone().count() as u64 * TOKENS, "the page that was being written is not there");
    forget(&worker).await;
    for seed in last {
        assert_eq!(rig.ask(&worker, seed).await, TOKENS);
    }
    assert_eq!([counter(&worker, "pages_damaged").await, counter(&worker, "errors").await], [0, 0]);
}

#[tokio::test]
async fn two_workers_that_write_ten_times_the_cap_across_a_restart_stay_within_it() {
    const CAP: u64 = 2 << 20;
    let (rig, mut most, mut seeds) = (Rig::on_folder().await, 0, 0..);
    for _ in 0..2 {
        let workers =
            tokio::join!(rig.worker("--hicache-storage-size 2MiB"), rig.worker("--hicache-storage-size 2MiB"));
        // A page is 33 KiB.
        for round in 1..=13 {
            let bodies = [(); 2].map(|()| rig.body(seeds.next().unwrap(), TOKENS + 8));
            tokio::join!(workers.0.generate(&bodies[0]), workers.1.generate(&bodies[1]));
            for worker in [&workers.0, &workers.1] {
                eventually("the pages are stored", async || {
                    most = most.max(disk_use(rig.store.address().as_ref()));
                    counter(worker, "pages_written").await == round * PAGES
                })
                .await;
            }
        }
    }
    assert!((CAP / 10 * 9..=CAP).contains(&most), "{most}");
    let worker = rig.worker("--hicache-storage-size 2MiB").await;
    assert_eq!([rig.ask(&worker, seeds.start - 1).await, rig.ask(&worker, 0).await], [TOKENS, 0]);
}

#[test]
fn a_store_that_can_never_work_is_refused_at_the_start_and_no_password_is_shown() {
    let (model, folder) = (fixture("tiny-llama3"), tempfile::tempdir().unwrap());
    let worker = "decode --port 0 --device cpu --disaggregation-bootstrap-port 0 --hicache-storage";
    for (arguments, cause) in [
        (format!("{worker} redis://:hunter2@127.0.0.1:port"), "percent-encoded"),
        ("up --decode-args '--hicache-storage redsi://:hunter2@127.0.0.1'".into(), "scheme is unknown"),
        (format!("{worker} {:?}", model.join("config.json")), "cannot be a storage folder"),
        (format!("{worker} {:?} --hicache-storage-size 64KiB", folder.path()), "holds no page"),
    ] {
        let said = Process::refusal(&arguments, &model);
        assert!(said.contains(cause) && !said.contains("hunter2"), "{said}");
    }
}

/// Amazon's refusals quote the request that they refuse, and so does this server.
#[tokio::test]
async fn a_buckets_refusal_is_logged_without_the_credentials_that_it_quotes() {
    let (rig, listener) = (Rig::on_folder().await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let mut command = rig.command("decode");
    command.env("AWS_ENDPOINT_URL", format!("http://{}", listener.local_addr().unwrap())).env("RUST_LOG", "debug");
    command.envs(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"].map(|name| (name, "hunter2")));
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let mut request = [0; 4096];
            let len = stream.read(&mut request).await.unwrap_or(0);
            let head = b"HTTP/1.0 403 Forbidden\r\n\r\n<Error><Code>ExpiredToken</Code>";
            let _ = stream.write_all(&[head, &request[..len]].concat()).await;
        }
    });
    let worker = Process::start(command.env("BATON_HICACHE_STORAGE", "s3://bucket")).await;
    assert_eq!(rig.ask(&worker, 1).await, 0);
    worker.wait_for_log("ExpiredToken").await;
    assert!(!worker.log().contains("hunter2"));
}
