//! What a costly grammar can take, and for how long.

use std::process::Command;
use std::sync::Arc;

use baton_budget::{Budget, Lane, Limits};
use baton_request::{Advance, ClientId, Failure, Grammar, Guide, Request, TokenId};
use baton_server::Grammars;
use futures_util::FutureExt;
use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::{CHAT, assert_is_place, chat, choice, place, schema_format, with};
use crate::harness::{Process, eventually};

const COMPILES: &str = "baton_grammar_compiles_total";
const TOKENIZER: &str = include_str!("../../../../fixtures/common/tokenizer.json");

/// A schema whose compilation has one step of 2^60 cases, which llguidance does not count.
fn intersection(seed: u8) -> Value {
    let pattern =
        |at: u8| json!({"pattern": format!(".*{}{}{seed}.*", char::from(b'a' + at % 6), char::from(b'g' + at / 6))});
    schema_format(json!({"type": "string", "allOf": (0..60).map(pattern).collect::<Value>()}))
}

fn descendants(pid: u32) -> Vec<u32> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: String = threads.filter_map(|it| std::fs::read_to_string(it.path().join("children")).ok()).collect();
    let children = lists.split_whitespace().map(|child| child.parse().unwrap());
    children.flat_map(|child| [vec![child], descendants(child)].concat()).collect()
}

async fn until_processes(server: &Process, count: usize) {
    eventually(&format!("there are {count} processes"), async || descendants(server.pid()).len() == count).await;
}

async fn assert_serves_a_schema(server: &Process) {
    assert_is_place(&choice(server, &chat(1, schema_format(place()))).await["message"]["content"]);
}

#[tokio::test]
async fn endless_grammars_hold_up_no_other_and_end_when_their_clients_leave() {
    let server = Process::worker("decode", "").await;
    let bodies = [0, 1, 2, 3].map(|seed| chat(1, intersection(seed)));
    let other = async {
        // The root process, and one for each grammar.
        until_processes(&server, 5).await;
        assert_serves_a_schema(&server).await;
    };
    tokio::select! {
        replies = join_all(bodies.iter().map(|body| server.post(CHAT, body))) => panic!("they came first: {replies:?}"),
        () = other => {}
    }
    // The root process, the schema's, and the one that its answer has left.
    until_processes(&server, 3).await;
}

#[tokio::test]
async fn a_grammar_that_outgrows_its_process_is_refused_by_the_name_of_the_limit() {
    let server = Process::worker("decode", "").await;
    // llguidance's own count stops the second.
    for (fields, cause) in
        [(intersection(0), "too complex: the limit is"), (json!({"regex": "a{4000000000}"}), "too complex")]
    {
        let (status, reply) = server.post(CHAT, &chat(1, fields)).await;
        let message = reply["error"]["message"].as_str().unwrap_or_default();
        assert!(status == 400 && message.contains(cause), "{reply}");
    }
    assert_serves_a_schema(&server).await;
    server.assert_clean().await;
}

#[tokio::test]
async fn a_grammar_is_compiled_once_for_all_samples_and_kept_within_its_namespace() {
    let cluster = Process::up("").await;
    for (salt, compiles) in [("a", 1), ("a", 1), ("b", 2)] {
        let fields = json!({"regex": "(abc ){10000}", "n": 32, "max_tokens": 8, "cache_salt": salt});
        let reply = cluster.ask(CHAT, &chat(1, fields)).await;
        assert!(reply["choices"][31]["message"]["content"].as_str().unwrap().starts_with("abc abc"));
        assert_eq!(cluster.metric("decode", COMPILES).await, compiles);
    }
}

#[tokio::test]
async fn grammars_outlive_their_processes_and_no_process_outlives_its_worker() {
    let server = Process::worker("decode", "").await;
    assert_serves_a_schema(&server).await;
    until_processes(&server, 3).await;
    let have_ended = |pids: &[u32]| {
        let state = |pid| std::fs::read_to_string(format!("/proc/{pid}/status"));
        pids.iter().all(|pid| !state(pid).is_ok_and(|status| !status.contains("(zombie)")))
    };
    let first = descendants(server.pid());
    first.iter().rev().for_each(|&pid| Process::signal(pid, libc::SIGKILL));
    until_processes(&server, 0).await;
    assert_serves_a_schema(&server).await;
    let second = descendants(server.pid());
    drop(server);
    eventually("they have ended", async || have_ended(&second)).await;
}

#[tokio::test]
async fn a_full_worker_compiles_nothing() {
    let server = Process::worker("decode", "--max-running-requests 1 --max-queued-requests 0").await;
    let long = json!({"regex": "a{5000}", "n": 128, "max_tokens": 1900});
    let _stream = server.open_stream(CHAT, &chat(1, long)).await;
    assert_eq!(server.post(CHAT, &chat(1, intersection(0))).await.0, 429);
    assert_eq!(server.metric("decode", COMPILES).await, 1);
}

fn grammars() -> Arc<Grammars> {
    let card = json!({
        "name": "tiny", "tokenizer": TOKENIZER,
        "special_tokens": {}, "eos_ids": [2], "vocab_size": 320, "context_length": 2048, "sampling": {},
    });
    // The shell drops the test's own arguments, which are added to these.
    let program = || {
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec "$0" decode"#, env!("CARGO_BIN_EXE_baton")]);
        command
    };
    Arc::new(Grammars::new(Arc::new(serde_json::from_value(card).unwrap()), program))
}

async fn advance(guide: Box<dyn Guide>, advance: Advance) -> Result<Box<dyn Guide>, Failure> {
    let (done, advanced) = oneshot::channel();
    guide.advance(advance, Box::new(|guide| _ = done.send(guide)));
    advanced.await.unwrap()
}

#[tokio::test]
async fn neither_a_draft_nor_an_earlier_answer_changes_where_an_answer_fails() {
    // After `y`, there are more ways to go on than llguidance follows.
    let ways: Vec<String> = (0..2500).map(|at| format!(r#""a" "{at}""#)).collect();
    let lark = format!(r#"start: "w" ("x" "z" | "y" ({}))"#, ways.join(" | "));
    let (grammars, grammar) = (grammars(), Grammar { field: "regex".into(), lark: lark.into() });
    let (share, request) = (Budget::default().share(ClientId(1)), Request::default());
    let tokenizer: Value = serde_json::from_str(TOKENIZER).unwrap();
    let [w, x, y, z] = ["w", "x", "y", "z"].map(|it| tokenizer["model"]["vocab"][it].as_u64().unwrap() as TokenId);
    let answer = async |proposed: TokenId, draft_len: usize, chosen: TokenId| {
        let (cancelled, _client) = oneshot::channel();
        let guide = grammars.guide(&grammar, &request, share.clone(), cancelled).await.unwrap();
        let guide = advance(guide, Advance { tokens: vec![w], proposed: vec![proposed], draft_len }).await.unwrap();
        let draft: Vec<TokenId> = guide.draft().iter().map(|token| token.id).collect();
        let guide = advance(guide, Advance { tokens: vec![chosen], ..Advance::default() }).await;
        (draft, guide.map(|guide| Arc::clone(guide.allowed())).map_err(|failure| failure.to_string()))
    };
    let ((_, after_y), (_, after_x)) = (answer(y, 0, y).await, answer(x, 0, x).await);
    assert!(after_y.as_ref().is_err_and(|why| why.contains("too complex")), "{after_y:?}");
    assert_eq!(after_x.as_ref().unwrap()[z as usize / 32], 1 << (z % 32));
    assert_eq!(answer(x, 1, x).await, (vec![x], after_x.clone()));
    assert_eq!(answer(y, 1, x).await, (vec![], after_x));
    assert_eq!(answer(x, 1, y).await, (vec![x], after_y));
}

#[tokio::test]
async fn an_answers_process_serves_the_next_of_its_grammar_and_namespace_with_the_same_bits() {
    let server = Process::worker("decode", "").await;
    let ask = async |seed: u32, salt: &str| {
        let fields = with(schema_format(place()), json!({"cache_salt": salt, "logprobs": true}));
        choice(&server, &chat(seed, fields)).await
    };
    let first = ask(1, "a").await;
    let processes = descendants(server.pid());
    assert!(ask(2, "a").await != first && ask(1, "a").await == first);
    assert_eq!((processes.len(), descendants(server.pid())), (3, processes));
    assert_eq!(ask(1, "b").await, first);
    assert_eq!(descendants(server.pid()).len(), 5);
}

/// A stream's later samples are polled only as its client reads.
#[tokio::test]
async fn a_request_that_is_not_polled_keeps_no_turn() {
    let grammars = grammars();
    let (budget, request) = (Budget::new(Limits { cores: 2, ..Limits::default() }), Request::default());
    let guide = async |padding: usize| {
        let grammar = Grammar { field: "regex".into(), lark: format!("start: /a/{}", " ".repeat(padding)).into() };
        grammars.guide(&grammar, &request, budget.share(ClientId(1)), oneshot::channel().0).await
    };
    guide(0).await.unwrap();

    // A large grammar asks for the one long turn, which it is given when nobody polls it.
    let other = budget.share(ClientId(2));
    let (turn, mut unread) = (other.turn(Lane::Long).await, Box::pin(guide(100 << 10)));
    assert!(unread.as_mut().now_or_never().is_none());
    tokio::task::yield_now().await;
    drop(turn);
    eventually("the turn is free", async || other.turn(Lane::Long).now_or_never().is_some()).await;
    unread.await.unwrap();
}

/// As Pydantic writes a discriminated union whose tags have defaults, and so are not required.
#[tokio::test]
async fn a_long_tagged_union_is_within_the_budget() {
    let variant = |tag| {
        let properties = json!({"op": {"const": tag, "default": tag, "type": "string"}, "x": {"type": "boolean"}});
        json!({"type": "object", "properties": properties, "required": ["x"], "additionalProperties": false})
    };
    let names = || (0..100).map(|at| format!("A{at}"));
    let definitions: Value = names().map(|name| (name.clone(), variant(name))).collect();
    let branches: Value = names().map(|name| json!({"$ref": format!("#/$defs/{name}")})).collect();
    let schema = json!({"$defs": definitions, "discriminator": {"propertyName": "op"}, "oneOf": branches});
    let server = Process::worker("decode", "").await;
    let body = json!({"prompt": "a", "json_schema": schema, "max_tokens": 500, "seed": 1});
    let reply = server.ask("/v1/completions", &body).await;
    let answer: Value = serde_json::from_str(reply["choices"][0]["text"].as_str().unwrap()).unwrap();
    assert!(names().any(|name| answer["op"] == name) && answer["x"].is_boolean(), "{answer}");
}
