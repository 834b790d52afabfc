//! Starting, stopping and restarting, and the commands that talk to a cluster.

mod logging;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{
    Api, Process, baton, bits, eventually, fixture, program, prompt, read_json, sampled, tiny_copy, with,
};

async fn pids(cluster: &Api) -> Vec<u32> {
    cluster.workers().await.iter().filter_map(|worker| Some(worker["pid"].as_u64()? as u32)).collect()
}

/// A zombie has ended too: it only waits for whoever adopted it.
pub fn has_ended(pid: u32) -> bool {
    let state = std::process::Command::new("ps").args(["-o", "stat=", "-p", &pid.to_string()]).output().unwrap().stdout;
    state.trim_ascii().first().is_none_or(|&state| state == b'Z')
}

#[tokio::test]
async fn no_worker_outlives_baton_up() {
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGKILL] {
        let mut cluster = Process::up("").await;
        let workers = pids(&cluster).await;
        assert!(workers.len() == 2 && !workers.iter().any(|&pid| pid == cluster.pid() || has_ended(pid)));
        Process::signal(cluster.pid(), signal);
        assert_eq!(cluster.wait().success(), signal != libc::SIGKILL);
        eventually("the workers have ended", async || workers.iter().all(|&pid| has_ended(pid))).await;
    }
}

#[tokio::test]
async fn a_worker_that_dies_is_restarted_and_hands_off_again() {
    let cluster = Process::up("").await;
    let request = sampled(&prompt(1, 80), 8);
    let reference = bits(&cluster.generate(&request).await);
    for victim in [0, 1] {
        let pid = pids(&cluster).await[victim];
        Process::signal(pid, libc::SIGKILL);
        eventually("it is back", async || matches!(&pids(&cluster).await[..], [a, b] if ![*a, *b].contains(&pid)))
            .await;
        cluster.wait_for_workers().await;
        cluster.flush().await;
        let reply = cluster.generate(&request).await;
        assert_eq!((bits(&reply), &reply["meta_info"]["transferred_tokens"]), (reference.clone(), &json!(79)));
    }
    cluster.assert_clean().await;
}

#[tokio::test]
async fn decode_computes_the_prompt_itself_when_prefill_cannot_hold_it_or_has_died() {
    let prefill = Process::worker("prefill", "--max-total-tokens 64").await;
    let decode = Process::worker("decode", "").await;
    let router = Process::router(&[&prefill], &[&decode]).await;
    let requests = [sampled(&prompt(1, 100), 8), sampled(&prompt(2, 50), 8)];
    let references = crate::same_bits::references(&decode, &requests).await;
    router.flush().await;

    let reply = router.generate(&requests[0]).await;
    assert_eq!(bits(&reply), references[0]);
    assert!(reply["meta_info"]["handoff_fallback"].as_str().unwrap().contains("holds 64 tokens"), "{reply}");
    router.assert_clean().await;

    drop(prefill);
    let reply = router.generate(&requests[1]).await;
    assert_eq!((bits(&reply), &reply["meta_info"]["transferred_tokens"]), (references[1].clone(), &json!(0)));
    decode.assert_clean().await;
}

#[tokio::test]
async fn status_chat_and_flush_talk_to_a_cluster() {
    let cluster = Process::up("").await;
    let question = "Hello, is anybody there?";
    let body =
        json!({"messages": [{"role": "user", "content": question}], "max_tokens": 12, "seed": 1, "stop": "\u{0}"});
    let answer = cluster.ask("/v1/chat/completions", &body).await["choices"][0]["message"]["content"].take();
    let printed = cluster.command(&format!("chat --max-tokens 12 --seed 1 '{question}'"));
    let letters: String = answer.as_str().unwrap().chars().filter(char::is_ascii_alphabetic).collect();
    let mut rest = printed.chars();
    assert!(
        !letters.is_empty() && letters.chars().all(|letter| rest.any(|it| it == letter)),
        "{printed:?} for {answer}"
    );

    cluster.assert_clean().await;
    let cached = || -> Vec<Value> {
        let status: Value = serde_json::from_str(&cluster.command("status --json")).unwrap();
        status["workers"].as_array().unwrap().iter().map(|it| json!([it["role"], it["pages"]["cached"] != 0])).collect()
    };
    assert_eq!(cached(), [json!(["prefill", true]), json!(["decode", true])]);
    cluster.command("flush");
    assert_eq!(cached(), [json!(["prefill", false]), json!(["decode", false])]);
}

/// The URL of a server that answers one request with each of `bodies` in turn.
fn scripted(bodies: Vec<String>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for body in bodies {
            let mut stream = BufReader::new(listener.accept().unwrap().0);
            let head: Vec<String> =
                stream.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
            let length = head.iter().find_map(|line| line.strip_prefix("content-length: "));
            let mut request = vec![0; length.map_or(0, |length| length.parse().unwrap())];
            stream.read_exact(&mut request).unwrap();
            let reply = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len());
            stream.get_mut().write_all(reply.as_bytes()).unwrap();
        }
    });
    url
}

#[test]
fn chat_shows_reasoning_harmlessly_on_stderr_and_keeps_it_out_of_the_answer() {
    let deltas = [("reasoning_content", "Two\x1b[2J"), ("reasoning_content", " and two"), ("content", "Four")];
    let events = deltas.map(|(field, text)| format!("data: {}\n\n", json!({"choices": [{"delta": {field: text}}]})));
    let url = scripted(vec![json!({"data": [{"id": "m"}]}).to_string(), events.concat() + "data: [DONE]\n\n"]);
    let output = baton(&format!("chat --url {url} Add")).output().unwrap();
    assert_eq!(String::from_utf8(output.stderr).unwrap(), "Two\\u001b[2J and two\n");
    assert_eq!(String::from_utf8(output.stdout).unwrap(), "Four\n");
}

#[test]
fn doctor_reports_the_limit_on_open_files_that_a_server_would_raise_its_own_to() {
    let script = r#"ulimit -Sn 256 && ulimit -Hn && exec "$0" doctor"#;
    let output = Command::new("sh").args(["-c", script]).arg(program()).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let (hard, report) = text.split_once('\n').unwrap();
    assert!(report.contains(&format!("Open files     {hard}\n")), "{text}");
}

#[test]
fn what_cannot_be_served_is_refused_at_start_by_name() {
    let falcon = tiny_copy();
    let path = falcon.path().join("config.json");
    let config = with(read_json(&path), json!({"architectures": ["FalconForCausalLM"], "model_type": "falcon"}));
    std::fs::write(&path, config.to_string()).unwrap();
    let tiny = fixture("tiny-llama3");
    for (arguments, model, cause) in [
        ("up --port 0", falcon.path(), "Falcon"),
        ("up --port 0 --max-total-tokens 8", &tiny, "less than one page"),
        ("decode --port 0 --context-length 4096", &tiny, "more than the model's 2048"),
        ("prefill --port 0 --host 0.0.0.0", &tiny, "needs a cluster secret"),
    ] {
        let said = Process::refusal(arguments, model);
        assert!(said.contains(cause), "`{arguments}` said: {said}");
    }
}
