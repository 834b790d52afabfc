//! `/probe` and `baton probe` tell what each worker and tier holds, and change nothing.

use serde_json::{Value, json};

use crate::harness::{Process, prompt, sampled};
use crate::hints_rig::{SMALL_L1, TestNamespace, held, push_out_of_l1, served, until_held};

#[tokio::test]
async fn a_probe_follows_a_prompt_down_the_tiers_and_brings_nothing_back_up() {
    let store = tempfile::tempdir().unwrap();
    let path = shlex::try_quote(store.path().to_str().unwrap()).unwrap();
    let worker = Process::worker("decode", &format!("{SMALL_L1} --hicache-storage {path}")).await;
    let space = TestNamespace("salt", "key");
    let body = space.body(&prompt(1, 300));
    assert_eq!(held(&worker, &body).await, [0; 3]);
    worker.generate(&body).await;
    until_held(&worker, &body, [288; 3]).await;
    assert_eq!(held(&worker, &space.body(&[prompt(1, 100), prompt(2, 200)].concat())).await, [96; 3]);
    for other in [TestNamespace("salt", ""), TestNamespace("", "key"), TestNamespace::NONE] {
        assert_eq!(held(&worker, &other.body(&prompt(1, 300))).await, [0; 3], "{other:?}");
    }
    push_out_of_l1(&worker).await;
    for _ in 0..2 {
        assert_eq!(held(&worker, &body).await, [0, 288, 288]);
    }
    worker.flush().await;
    for _ in 0..2 {
        assert_eq!(held(&worker, &body).await, [0, 0, 288]);
    }
    worker.assert_clean().await;
}

#[tokio::test]
async fn a_probe_does_not_save_a_prompt_from_eviction() {
    let worker = Process::worker("decode", "--max-total-tokens 256").await;
    let [old, young, next] = [1, 2, 3].map(|seed| sampled(&prompt(seed, 100), 1));
    worker.generate(&old).await;
    worker.generate(&young).await;
    assert_eq!(held(&worker, &old).await, [96, 0, 0]);
    worker.generate(&next).await;
    assert!(held(&worker, &old).await[0] < 96);
    assert_eq!(served(&worker.generate(&young).await), [96, 0, 0, 0]);
}

#[tokio::test]
async fn the_command_takes_a_prompt_in_every_form_and_lists_every_worker() {
    let (prefill, decode) = (Process::worker("prefill", "").await, Process::worker("decode", "").await);
    let router = Process::router(&[&prefill], &[&decode]).await;
    let text = "all work and no play ".repeat(8) + "makes a long prompt";
    let chat = json!({"messages": [{"role": "user", "content": text}], "max_tokens": 1, "cache_salt": "s"});
    let said = router.ask("/v1/chat/completions", &chat).await["usage"]["prompt_tokens"].take();
    let plain = json!({"text": text, "extra_key": "k", "sampling_params": {"max_new_tokens": 1}});
    let plain = router.generate(&plain).await["meta_info"]["prompt_tokens"].take();
    router.generate(&sampled(&prompt(1, 70), 1)).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), format!("\u{feff}{text}\r\n")).unwrap();

    for (arguments, tokens, found) in [
        (format!("--extra-key k {text}"), &plain, true),
        (format!("--extra-key k --file '{}'", file.path().display()), &plain, true),
        (format!("--cache-salt k {text}"), &plain, false),
        (format!("--cache-salt s --chat {text}"), &said, true),
        (format!("--cache-salt s --messages '{}'", chat["messages"]), &said, true),
        (format!("--messages '{chat}'"), &said, true),
        (format!("--ids {:?}", prompt(1, 70)), &json!(70), true),
    ] {
        let probe: Value = serde_json::from_str(&router.command(&format!("probe --json {arguments}"))).unwrap();
        // Prefill leaves the prompt's last token to decode.
        let worker = |process: &Process, role, left: u64| {
            let device = u64::from(found) * (tokens.as_u64().unwrap() - left) / 16 * 16;
            json!({"url": process.url(), "role": role, "cached_tokens": {"device": device, "host": 0, "storage": 0}})
        };
        let workers = [worker(&prefill, "prefill", 1), worker(&decode, "decode", 0)];
        assert_eq!(probe, json!({"prompt_tokens": tokens, "workers": workers}), "{arguments}");
    }

    // Stopped and not killed, so that its port stays this test's.
    Process::signal(prefill.pid(), libc::SIGSTOP);
    let table = router.command(&format!("probe --ids {:?}", prompt(1, 70)));
    let rows: Vec<Vec<_>> = table.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(rows[3..5], [["prefill", prefill.url(), "-", "-", "-"], ["decode", decode.url(), "64", "0", "0"]]);
    // It is the second message if the router still had a connection.
    assert!(table.contains("it cannot be reached") || table.contains("it stopped answering"), "{table}");
}
