//! Slow and silent clients, too many of them, and who may operate the server.

use std::time::Duration;

use baton_request::{Event, Request, Scored};
use baton_server::{ClientLimits, Options, WorkerClient};
use futures_util::StreamExt;
use futures_util::future::ready;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::rig::*;

/// More output than the sockets' buffers hold.
const TOKENS: usize = 200_000;

/// A server whose answers never end. They have `tokens` tokens at once.
async fn endless(limits: ClientLimits, tokens: usize) -> Rig {
    let script = move |request: &Request| {
        let token = Event::Token(Scored { id: 40, logprob: None, top: Vec::new(), asked: Vec::new() });
        Ok([answer(request, &[]).remove(0)].into_iter().chain(std::iter::repeat_n(token, tokens)).collect())
    };
    Rig::start(card(), Box::new(script), Options { limits, ..Options::default() }).await
}

pub async fn send(rig: &Rig, bytes: &str) -> TcpStream {
    let mut stream = TcpStream::connect(rig.url.trim_start_matches("http://")).await.unwrap();
    stream.write_all(bytes.as_bytes()).await.unwrap();
    stream
}

fn post(body: &str, length: usize) -> String {
    format!("POST {COMPLETIONS} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n{body}")
}

fn streaming() -> String {
    let body = json!({"prompt": "x", "stream": true}).to_string();
    post(&body, body.len())
}

/// What the server says until it hangs up.
pub async fn rest(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    let _ = tokio::time::timeout(TEST_TIMEOUT, stream.read_to_end(&mut bytes)).await.unwrap();
    String::from_utf8(bytes).unwrap()
}

#[tokio::test]
async fn a_client_that_says_nothing_or_reads_nothing_is_cut_off_and_one_that_waits_is_not() {
    let limits = ClientLimits { client_timeout: Duration::from_secs(2), ..ClientLimits::default() };
    let (quiet, loud) = (endless(limits, 0).await, endless(limits, TOKENS).await);
    let _waiting = send(&quiet, &streaming()).await;
    quiet.until_open(1).await;
    for silent in [send(&quiet, "").await, send(&quiet, "POST /generate HTTP/1.1\r\nho").await] {
        rest(silent).await;
    }
    let link = WorkerClient::new(&loud.url.parse().unwrap(), LINK_TOKEN, TEST_TIMEOUT).unwrap();
    let slow_router = link.generate(&Request::default(), None).await.unwrap();
    for _ in 0..2 {
        let _deaf = send(&loud, &streaming()).await;
        loud.until_open(2).await;
        loud.until_open(1).await;
    }
    assert_eq!(
        slow_router.events.take(TOKENS).filter(|event| ready(matches!(event, Event::Token(_)))).count().await,
        TOKENS - 1
    );
    quiet.until_open(1).await;
}

#[tokio::test]
async fn at_the_limits_silent_clients_make_way_and_more_choices_are_refused() {
    let rig = endless(ClientLimits { choices: 3, idle: 2, ..ClientLimits::default() }, 0).await;
    let _first = send(&rig, &streaming()).await;
    rig.until_open(1).await;
    let silent = [send(&rig, "").await, send(&rig, &post("{", 100)).await];
    let _others = [send(&rig, "").await, send(&rig, &streaming()).await];
    for stream in silent {
        assert_eq!(rest(stream).await, "");
    }
    rig.until_open(2).await;
    for (n, status) in [(2, 429), (4, 400)] {
        let error = rig.refused(COMPLETIONS, json!({"prompt": "x", "n": n}), status).await;
        assert!(error["message"].as_str().unwrap().contains("--max-concurrent-requests"));
    }
    assert_eq!(rig.get("/health").await.0, 200);
    rig.until_open(2).await;
}

#[tokio::test]
async fn an_operation_that_is_not_understood_changes_nothing() {
    let rig = Rig::saying("").await;
    for (route, body, cause) in [
        ("/drain", json!({"wroker": "http://a"}), "wroker"),
        ("/pd_role_switch", json!({"new_role": "decode", "wroker": "http://a"}), "wroker"),
        ("/pd_role_switch", json!({}), "new_role"),
        ("/pd_role_switch", json!({"new_role": "both"}), "new_role"),
    ] {
        assert!(rig.refused(route, body, 400).await["message"].as_str().unwrap().contains(cause));
    }
}

#[tokio::test]
async fn huge_cumulative_events_are_all_sent_and_too_many_prompt_scores_are_refused() {
    let rig = Rig::saying("one two three").await;
    let body = |prompts: usize, n| {
        json!({"input_ids": vec![vec![40; 2000]; prompts], "return_logprob": true, "logprob_start_len": 0,
               "top_logprobs_num": 8, "sampling_params": {"n": n, "max_new_tokens": 4}})
    };
    let events = rig.streamed(GENERATE, &body(1, 3)).await;
    assert_eq!(events.iter().filter(|event| !event["meta_info"]["finish_reason"].is_null()).count(), 3);

    let rig = Rig::new(baton_request::ModelCard { context_length: 40_000, ..card() }, |_| unreachable!()).await;
    let body = with(&with(&body(1, 128), "input_ids", vec![40; 33_000]), "top_logprobs_num", 0);
    assert!(rig.refused(GENERATE, body, 400).await["message"].as_str().unwrap().contains("4194304"));
}
