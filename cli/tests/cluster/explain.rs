//! Following one request through real processes: `baton explain`, the logs, and aborting it.

use baton_server::{Explanation, PromptExplanation};
use serde_json::{Value, json};

use crate::harness::{Api, Process, baton, eventually, pid, prompt, sampled, with};
use crate::hints_rig::{SMALL_L1, TestNamespace, control, hinted, push_out_of_l1, until_held};
use crate::ranks_rig::Faults;
use crate::storage_rig::{self, forget};
use crate::survival_rig::{busy_decoder, long, read};
use crate::transfer_rig::{Fault, Pair, by, request};

fn named(id: &str, body: Value) -> Value {
    with(body, json!({"rid": id}))
}

/// Explains a request, and checks that neither its timeline nor its KV sources have a gap.
async fn explain(server: &Api, id: &str) -> PromptExplanation {
    let (status, text) = server.get(&format!("/explain?id={id}")).await;
    assert_eq!(status, 200, "{text}");
    let explanation = serde_json::from_str::<Explanation>(&text).unwrap().prompts.remove(0);
    let end = explanation.timeline.iter().fold(0.0, |end, stage| {
        assert!((stage.start_seconds - end).abs() < 1e-6 && stage.seconds >= 0.0, "{text}");
        end + stage.seconds
    });
    assert!(explanation.first_token_seconds.unwrap_or(0.0) <= end + 1e-6, "{text}");
    let tokens = explanation.kv.iter().fold(0, |end, part| {
        assert_eq!(part.start, end, "{text}");
        end + part.tokens
    });
    assert_eq!(tokens, explanation.first_token_seconds.map_or(0, |_| explanation.prompt_tokens), "{text}");
    explanation
}

async fn ask_and_explain(server: &Api, body: &Value) -> PromptExplanation {
    explain(server, server.generate(body).await["meta_info"]["id"].as_str().unwrap()).await
}

fn sources(explanation: &PromptExplanation) -> Vec<(&str, usize)> {
    explanation.kv.iter().map(|part| (&*part.source, part.tokens)).collect()
}

fn took(explanation: &PromptExplanation, what: &str) -> f64 {
    explanation.timeline.iter().filter(|stage| stage.what.contains(what)).map(|stage| stage.seconds).sum()
}

#[tokio::test]
async fn a_handoff_is_followed_from_the_router_through_prefill_to_decode() {
    let cluster = Process::up("").await;
    let cold = ask_and_explain(&cluster, &named("cold", sampled(&prompt(1, 600), 8))).await;
    let mut places: Vec<_> = cold.timeline.iter().map(|stage| (&*stage.place, stage.worker.as_deref())).collect();
    places.dedup();
    let (prefill, decode) = (cluster.worker_api("prefill").await, cluster.worker_api("decode").await);
    let (on_prefill, on_decode) = (("prefill", Some(prefill.url())), ("decode", Some(decode.url())));
    assert_eq!(places, [("router", None), on_decode, on_prefill, on_decode]);
    assert!(took(&cold, "compute the prompt") > 0.0 && took(&cold, "generate") > 0.0, "{cold:#?}");
    assert_eq!((cold.transferred_tokens, cold.completion_tokens, &*cold.outcome), (599, Some(8), "length"));

    cluster.generate(&named("fork", sampled(&[prompt(1, 330), prompt(2, 70)].concat(), 8))).await;
    let text = cluster.command("explain fork");
    let lines: Vec<_> = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for expected in ["0 320 L1", "320 64 computed the prompt parts from request cold at token 330"] {
        assert!(lines.iter().any(|line| line == expected), "{text}");
    }
    assert!(text.contains("400 tokens in, 320 of them cached") && text.contains(prefill.url()), "{text}");
    let json: Explanation = serde_json::from_str(&cluster.command("explain fork --json")).unwrap();
    assert_eq!(json.prompts[0].kv, explain(&cluster, "fork").await.kv);

    let elsewhere = baton("explain fork --url").arg(decode.url()).output().unwrap();
    assert!(!elsewhere.status.success() && String::from_utf8_lossy(&elsewhere.stderr).contains("only the server that"));
}

#[tokio::test]
async fn l1_l2_a_peer_and_a_flush_are_each_named() {
    let (worker, other) = tokio::join!(Process::worker("decode", SMALL_L1), Process::worker("decode", ""));
    let (tokens, tail) = (prompt(1, 300), ("computed", 12));
    let body = sampled(&tokens, 4);
    assert_eq!(sources(&ask_and_explain(&worker, &body).await), [("computed", 288), tail]);
    assert_eq!(sources(&ask_and_explain(&worker, &body).await), [("device", 288), tail]);
    push_out_of_l1(&worker).await;
    until_held(&worker, &body, [0, 288, 0]).await;
    let restored = ask_and_explain(&worker, &named("restored", body.clone())).await;
    assert!(sources(&restored) == [("host", 288), tail] && took(&restored, "restore") > 0.0, "{restored:#?}");

    other.generate(&sampled(&tokens[..100], 1)).await;
    let hinted = hinted(&body, &control(&worker).await, &TestNamespace::NONE.default_ids(&tokens));
    assert_eq!(sources(&ask_and_explain(&other, &hinted).await), [("device", 96), ("peer", 192), tail]);

    forget(&worker).await;
    let why = ask_and_explain(&worker, &body).await.kv.remove(0).why.unwrap();
    assert!(why.starts_with("request restored had them") && why.contains("evicted or flushed"), "{why}");
}

#[tokio::test]
async fn l3_is_named_and_so_is_a_page_that_it_could_not_give() {
    let rig = storage_rig::Rig::on_folder().await;
    rig.warm([1]).await;
    let (worker, body) = (rig.worker("").await, rig.body(1, storage_rig::TOKENS + 8));
    let whole = ask_and_explain(&worker, &body).await;
    assert!(sources(&whole) == [("storage", 192), ("computed", 8)] && took(&whole, "ask L3") > 0.0, "{whole:#?}");
    forget(&worker).await;
    std::fs::write(&rig.store.files()[5], "").unwrap();
    let damaged = ask_and_explain(&worker, &body).await;
    assert_eq!(sources(&damaged), [("storage", 80), ("computed", 112), ("computed", 8)]);
    assert!(damaged.kv[1].why.as_ref().unwrap().contains("failed or was too slow"), "{damaged:#?}");
}

#[tokio::test]
async fn a_handoff_that_was_given_up_says_why() {
    let pair = Pair::start("", "").await;
    pair.relay.set(Some(Fault::FlipBit));
    let explanation = ask_and_explain(&pair.decode, &by(&pair.prefill, named("flipped", request(1))).await).await;
    assert!(explanation.transferred_tokens == 0 && took(&explanation, "given up") > 0.0, "{explanation:#?}");
    assert!(pair.decode.command("explain flipped").contains(&explanation.handoff_fallback.unwrap()));
}

#[tokio::test]
async fn a_move_after_a_workers_death_names_both_workers() {
    let ((cluster, throttle), body) = (Faults::throttled("up", "--decode 2").await, long());
    let stream = cluster.open("/v1/completions", &body).await;
    let id = stream.headers()["x-request-id"].to_str().unwrap().to_owned();
    let kill = async {
        let is_generating = async || cluster.metric("decode", "baton_sampled_tokens_total").await >= 40;
        eventually("each sample has some tokens", is_generating).await;
        let victim = busy_decoder(&cluster).await;
        Process::signal(pid(&victim), libc::SIGKILL);
        drop(throttle);
        victim
    };
    let (answer, victim) = tokio::join!(read(stream, &body), kill);
    answer.unwrap();
    let explanation = explain(&cluster, &id).await;
    let [.., before, after] = &explanation.timeline[..] else { panic!("{explanation:#?}") };
    assert_eq!((&*before.what, before.worker.as_deref()), ("generate", victim["url"].as_str()));
    assert!(after.what.starts_with("go on generating, after its decode worker was lost"), "{after:?}");
    assert!(after.worker.is_some() && after.worker != before.worker && explanation.completion_tokens == Some(900));
    let text = cluster.command(&format!("explain {id}"));
    assert!(text.contains(&format!("\ndecode 2  {}\n", after.worker.as_ref().unwrap())), "{text}");
}

#[tokio::test]
async fn an_abort_at_the_router_frees_queued_and_running_requests_on_the_workers() {
    let cluster = Process::up("--decode-args '--max-running-requests 2'").await;
    let endless = |id, seed, n| with(named(id, sampled(&prompt(seed, 40), 2000)), json!({"sampling_params": {"n": n}}));
    let waiting = async || cluster.workers().await[1]["waiting"].as_u64().unwrap();
    let (running, queued) = (endless("running", 1, 64), endless("queued", 2, 2));
    let abort = async |id: &str| assert!(cluster.open("/abort_request", &json!({"rid": id})).await.status() == 200);
    let meanwhile = async {
        eventually("its samples fill the queue", async || waiting().await > 32).await;
        let abort_queued = async {
            let has_reached_decode = async || {
                let (_, text) = cluster.get("/explain?id=queued").await;
                text.contains("wait for the first token")
            };
            eventually("it is queued", has_reached_decode).await;
            abort("queued").await;
        };
        let (reply, ()) = tokio::join!(cluster.generate(&queued), abort_queued);
        assert_eq!(explain(&cluster, "running").await.outcome, "running");
        abort("running").await;
        reply
    };
    let (running, queued) = tokio::join!(cluster.generate(&running), meanwhile);
    let aborted = |reply: &Value| -> Vec<u64> {
        let samples = reply.as_array().unwrap().iter().map(|sample| &sample["meta_info"]);
        let aborted = samples.filter(|meta| meta["finish_reason"]["type"] == "abort");
        aborted.map(|meta| meta["completion_tokens"].as_u64().unwrap()).collect()
    };
    assert_eq!(aborted(&queued), [0, 0]);
    assert!(aborted(&running).len() > 32 && running[0]["meta_info"]["completion_tokens"] != 0);
    cluster.assert_clean().await;
    assert!(cluster.metric("decode", "baton_sampled_tokens_total").await < 32 * 2000);
    assert_eq!(explain(&cluster, "running").await.outcome, "abort");
}

#[tokio::test]
async fn all_three_processes_log_a_request_by_its_id_and_never_its_text() {
    let text = "The password is swordfish. ".repeat(4);
    let body = json!({"rid": "job-17", "text": text, "cache_salt": "pepper", "sampling_params": {"max_new_tokens": 4}});
    for flags in ["--log-requests", "--log-requests --log-format json", "--log-level trace", ""] {
        let cluster = Process::up(flags).await;
        cluster.generate(&body).await;
        assert_eq!(cluster.post("/generate", &with(body.clone(), json!({"stream": text}))).await.0, 400);
        Process::signal(cluster.pid(), libc::SIGTERM);
        let log = cluster.whole_log().await;
        assert!(!log.contains("swordfish") && !log.contains("pepper"), "{log}");
        let writer = |line: &str| -> Option<String> {
            if flags.contains("json") {
                let object: Value = serde_json::from_str(line).expect(line);
                assert!(["timestamp", "level", "message"].iter().all(|field| object[field].is_string()), "{line}");
                (object["id"] == "job-17").then(|| object["process"].as_str().unwrap().into())
            } else {
                line.contains(r#"id="job-17""#).then(|| line.split(' ').nth(1).unwrap().into())
            }
        };
        let mut writers: Vec<_> = log.lines().filter_map(writer).collect();
        writers.sort();
        let expected: &[&str] = if flags.is_empty() { &[] } else { &["decode", "prefill", "router", "router"] };
        assert_eq!(writers, expected, "{log}");
        assert_eq!(log.contains("request refused"), !flags.is_empty());
    }
}
