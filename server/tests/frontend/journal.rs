//! `/explain` and `/abort_request`, on answers whose every event is scripted.

use baton_request::{CachedTokens, Event, Failure, Finish, Request, Scored, Started, TokenId};
use baton_server::{ApiKey, Explanation, Keys, Options, PromptExplanation};
use serde_json::{Value, json};

use crate::rig::*;

const A: &str = "the-key-of-tenant-a";
const B: &str = "the-key-of-tenant-b";
const ADMIN: &str = "the-key-of-the-operator";
const OUTPUT: TokenId = 40;

/// The request's id says how far its answer gets, and whether 20 tokens were cached or none.
fn script(request: &Request) -> Result<Vec<Event>, Failure> {
    let cached = CachedTokens { device: if request.id == "part" { 20 } else { 0 }, ..CachedTokens::default() };
    let started = Event::Started(Box::new(Started { page_tokens: 16, cached, ..Started::default() }));
    let token = Event::Token(Scored {
        id: OUTPUT,
        logprob: request.logprobs.map(|_| -1.0),
        top: Vec::new(),
        asked: Vec::new(),
    });
    match request.id.split('-').next().unwrap() {
        "refused" => Err(Failure::Overloaded("it is full".into())),
        "queued" => Ok(Vec::new()),
        "running" => Ok(vec![started, token]),
        _ => Ok(vec![started, token.clone(), token, Event::Finished(Finish::Length)]),
    }
}

async fn guarded() -> Rig {
    let keys = Keys { tenants: Some(tenants(&[("a", A), ("b", B)])), admin: ApiKey::new(ADMIN), api: None };
    Rig::start(card(), Box::new(script), Options { keys, ..Options::default() }).await
}

fn body(id: &str, prompt: &[TokenId]) -> Value {
    json!({"rid": id, "input_ids": prompt, "sampling_params": {"max_new_tokens": 2}})
}

async fn post(rig: &Rig, key: &str, route: &str, body: &Value) -> reqwest::Response {
    rig.client.post(rig.url.clone() + route).bearer_auth(key).json(body).send().await.unwrap()
}

async fn explain(rig: &Rig, key: &str, id: &str) -> Option<Vec<PromptExplanation>> {
    let response = rig.client.get(format!("{}/explain?id={id}", rig.url)).bearer_auth(key).send().await.unwrap();
    assert!([200, 404].contains(&response.status().as_u16()));
    response.json::<Explanation>().await.ok().map(|explanation| explanation.prompts)
}

/// Each part of the prompt, as its length and why it was computed.
async fn reasons(rig: &Rig, key: &str, id: &str) -> Vec<String> {
    let parts = explain(rig, key, id).await.unwrap().remove(0).kv;
    parts.into_iter().map(|part| format!("{}: {}", part.tokens, part.why.unwrap_or(part.source))).collect()
}

#[tokio::test]
async fn each_reason_for_a_miss_covers_the_tokens_that_it_explains() {
    let rig = Rig::new(card(), script).await;
    let first = vec![7; 600];
    rig.refused(GENERATE, body("refused", &first), 429).await;
    let _queued = tokio::spawn(rig.client.post(rig.url.clone() + GENERATE).json(&body("queued", &[9; 40])).send());
    rig.until_open(1).await;
    let scored = with(&with(&body("scored", &[8; 70]), "return_logprob", true), "logprob_start_len", 20);
    for (body, expected) in [
        (body("first", &first), &["592: no recent request", "8: only whole pages of 16"][..]),
        (body("again", &first), &["592: request first had them … evicted or flushed", "8: only"]),
        (
            body("fork", &[&first[..300], &[5; 50]].concat()),
            &["288: request again", "48: the prompt parts from request again at token 300", "14: only"],
        ),
        (
            body("turn", &[&first[..], &[OUTPUT; 40]].concat()),
            &["592: request again", "32: they are new since request again", "16: only"],
        ),
        (body("early", &[9; 40]), &["32: request queued … still being computed", "8: only"]),
        (scored, &["16: no recent request", "48: their logprobs were asked for", "6: only"]),
        (body("short", &[7]), &["1: only"]),
        (body("part", &[&first[..20], &[4; 9]].concat()), &["20: device", "8: the prompt parts", "1: the last token"]),
    ] {
        rig.whole(GENERATE, &body).await;
        let reasons = reasons(&rig, "", body["rid"].as_str().unwrap()).await;
        let fits = |(reason, pattern): (&String, &&str)| {
            let (start, rest) = pattern.split_once(" … ").unwrap_or((pattern, ""));
            reason.starts_with(start) && reason.contains(rest)
        };
        assert!(reasons.len() == expected.len() && reasons.iter().zip(expected).all(fits), "{reasons:#?}");
    }
    assert_eq!(explain(&rig, "", "refused").await.unwrap()[0].outcome, "failed: it is full");
    assert_eq!(explain(&rig, "", "queued").await.unwrap()[0].outcome, "running");
}

#[tokio::test]
async fn only_the_admin_key_learns_of_another_tenants_or_salts_requests() {
    let (guarded, open, prompt) = (guarded().await, Rig::new(card(), script).await, [7; 40]);
    for rig in [&guarded, &open] {
        post(rig, A, GENERATE, &body("first", &prompt)).await;
        let as_if_alone = reasons(rig, A, "first").await;
        post(rig, A, GENERATE, &with(&body("salted", &prompt), "cache_salt", "s")).await;
        post(rig, A, GENERATE, &with(&body("keyed", &prompt), "extra_key", "k")).await;
        assert_eq!([reasons(rig, A, "salted").await, reasons(rig, A, "keyed").await], [&*as_if_alone; 2]);
    }
    post(&guarded, B, GENERATE, &body("theirs", &prompt)).await;
    assert_eq!(reasons(&guarded, B, "theirs").await, reasons(&guarded, A, "first").await);
    assert_eq!((explain(&guarded, B, "first").await, explain(&guarded, A, "theirs").await), (None, None));
    assert!(reasons(&guarded, ADMIN, "theirs").await[0].starts_with("32: request keyed had them, but under another"));

    // Nor does taking another's id hide its request.
    post(&guarded, B, GENERATE, &body("first", &[7; 3])).await;
    assert_eq!(explain(&guarded, A, "first").await.unwrap()[0].prompt_tokens, 40);
}

#[tokio::test]
async fn a_request_is_found_by_any_id_that_its_client_saw() {
    let rig = Rig::new(card(), script).await;
    let chat = json!({"messages": [{"role": "user", "content": "a"}]});
    let batch = json!({"text": ["a", "b"], "rid": ["one", "two"], "sampling_params": {"n": 3}});
    for (route, body, prompts) in
        [(CHAT, chat, 1), (COMPLETIONS, json!({"prompt": ["a", "b"]}), 2), (GENERATE, batch, 2)]
    {
        let response = rig.send(route, body).await;
        let header = response.headers()["x-request-id"].to_str().unwrap().to_owned();
        let reply: Value = response.json().await.unwrap();
        for id in [&*header].into_iter().chain(reply["id"].as_str()) {
            let accounts = explain(&rig, "", id).await.unwrap();
            assert!(accounts.len() == prompts && accounts.iter().all(|it| it.route == route), "{accounts:?}");
        }
    }
    let [two] = &explain(&rig, "", "two").await.unwrap()[..] else { panic!("a rid names one prompt") };
    assert_eq!((two.samples, two.completion_tokens, &*two.outcome), (3, Some(2), "length"));
    assert_eq!((rig.get("/explain").await.0, rig.get("/explain?id=tw").await.0), (400, 404));
}

#[tokio::test]
async fn an_abort_ends_every_sample_queued_or_running_and_only_the_callers_own() {
    let rig = guarded().await;
    let ask = async |key: &str, id: &str| -> Vec<Value> {
        let response = post(&rig, key, GENERATE, &with(&body(id, &[7; 4]), "sampling_params", json!({"n": 3}))).await;
        let samples: Vec<Value> = response.json().await.unwrap();
        assert!(samples.iter().all(|it| it["meta_info"]["finish_reason"]["type"] == "abort"), "{samples:?}");
        samples.iter().map(|sample| sample["output_ids"].clone()).collect()
    };
    let aborts = async {
        rig.until_open(1 + 3 + 3).await;
        for (key, body, left) in [
            (B, json!({"rid": "queued"}), 7),
            (A, json!({"rid": "no-such-request"}), 7),
            (A, json!({"rid": "que"}), 6),
            (A, json!({"abort_all": true}), 3),
            (ADMIN, json!({"rid": "running-b"}), 0),
        ] {
            assert_eq!(post(&rig, key, "/abort_request", &body).await.status(), 200);
            rig.until_open(left).await;
            if left > 0 {
                assert_eq!(explain(&rig, B, "running-b").await.unwrap()[0].outcome, "running");
            }
        }
    };
    let (queued, running, theirs, ()) =
        tokio::join!(ask(A, "queued"), ask(A, "running-a"), ask(B, "running-b"), aborts);
    assert_eq!(json!([queued, running, theirs]), json!([[[], [], []], [[40], [40], [40]], [[40], [40], [40]]]));
    assert_eq!(rig.seen().len(), 7, "the other samples of a queued prompt are never sent");
    assert_eq!(explain(&rig, A, "queued").await.unwrap()[0].outcome, "abort");
    for body in [json!({}), json!({"rid": ""}), json!({"rid": 1})] {
        assert_eq!(post(&rig, A, "/abort_request", &body).await.status(), 400, "{body}");
    }
}

#[tokio::test]
async fn an_aborted_stream_ends_properly_and_one_whose_client_left_is_told_apart() {
    let rig = Rig::new(card(), script).await;
    let open = async |id: &str| {
        let request = rig.client.post(rig.url.clone() + CHAT).header("x-request-id", id);
        request.json(&json!({"messages": [{"role": "user", "content": "a"}], "stream": true})).send().await.unwrap()
    };
    let (aborted, left) = (open("running-1").await, open("running-2").await);
    // The id that an OpenAI client sees.
    rig.send("/abort_request", json!({"rid": "chatcmpl-running-1"})).await;
    let text = aborted.text().await.unwrap();
    assert!(text.contains(r#""finish_reason":"abort""#) && text.ends_with("data: [DONE]\n\n"), "{text}");
    drop(left);
    rig.until_open(0).await;
    assert_eq!(explain(&rig, "", "running-2").await.unwrap()[0].outcome, "disconnected");
}

#[tokio::test]
async fn the_journal_forgets_the_oldest_past_2048_prompts_or_a_million_tokens_but_none_in_progress() {
    // With the two of its answer, a long prompt has 2,048 tokens.
    for (prompt_tokens, most) in [(1, 2048), (CONTEXT - 2, 512)] {
        let rig = Rig::new(card(), script).await;
        let prompt = vec![7; prompt_tokens];
        let _running = rig.send(GENERATE, with(&body("running", &prompt), "stream", true)).await;
        rig.whole(GENERATE, &body("oldest", &prompt)).await;
        for batch in vec![&prompt; most - 1].chunks(256) {
            rig.whole(GENERATE, &with(&body("filler", &[]), "input_ids", json!(batch))).await;
        }
        assert!(explain(&rig, "", "oldest").await.is_some());
        rig.whole(GENERATE, &body("newest", &prompt)).await;
        assert_eq!(explain(&rig, "", "oldest").await, None);
        assert!(explain(&rig, "", "newest").await.is_some() && explain(&rig, "", "running").await.is_some());
    }
}

#[tokio::test]
async fn a_request_that_is_aborted_before_its_prompt_was_scored_still_gets_a_reply() {
    let rig = Rig::new(card(), script).await;
    for stream in [false, true] {
        for (route, body) in [
            (COMPLETIONS, json!({"prompt": "a b c", "echo": true, "logprobs": 1, "n": 2})),
            (CHAT, json!({"messages": [{"role": "user", "content": "a"}], "logprobs": true})),
            (GENERATE, json!({"text": "a b c", "return_logprob": true, "logprob_start_len": 0})),
        ] {
            let request = rig.client.post(rig.url.clone() + route).header("x-request-id", "queued");
            let abort = async {
                rig.until_open(1).await;
                rig.send("/abort_request", json!({"rid": "queued"})).await
            };
            let (response, _) = tokio::join!(request.json(&with(&body, "stream", stream)).send(), abort);
            let text = response.unwrap().text().await.unwrap();
            assert!(text.contains(r#""abort""#) && text.ends_with("data: [DONE]\n\n") == stream, "{text}");
            rig.until_open(0).await;
        }
    }
}
