//! Grammars, across workers and through their deaths.
//!
//! The tiny model says random tokens, so any order in these answers is the grammar's.

mod budgets;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::harness::{Api, Process, bits, eventually, fixture, pid, prompt, sampled, with};
use crate::ranks_rig::Faults;
use crate::survival_rig::{busy_decoder, moves, open, read, references};

const CHAT: &str = "/v1/chat/completions";

/// A schema that allows few enough texts that a random answer ends.
fn place() -> Value {
    json!({
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 6}, "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 3}},
        "required": ["city", "days"],
        "additionalProperties": false,
        "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 31}},
    })
}

fn assert_is_place(json: &Value) {
    let place: Value = serde_json::from_str(json.as_str().unwrap()).unwrap_or_else(|error| panic!("{json}: {error}"));
    let days = place["days"].as_array().unwrap();
    assert!(place["city"].as_str().unwrap().chars().count() <= 6 && place.as_object().unwrap().len() == 2, "{place}");
    assert!(days.len() <= 3 && days.iter().all(|day| (1..=31).contains(&day.as_u64().unwrap())), "{place}");
}

fn schema_format(schema: Value) -> Value {
    json!({"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}})
}

fn chat(seed: u32, fields: Value) -> Value {
    with(json!({"messages": [{"role": "user", "content": "Where?"}], "seed": seed, "max_tokens": 600}), fields)
}

fn tools(fields: Value) -> Value {
    let go = json!({"type": "function", "function": {"name": "go", "parameters": place()}});
    with(json!({"tools": [go, {"type": "function", "function": {"name": "stay"}}]}), fields)
}

async fn with_template(name: &str) -> Process {
    Process::worker("decode", &format!("--chat-template {:?}", fixture(&format!("templates/{name}.jinja")))).await
}

async fn choice(server: &Api, body: &Value) -> Value {
    server.ask(CHAT, body).await["choices"][0].take()
}

#[tokio::test]
async fn schemas_and_regexes_hold_and_give_the_same_bits_on_every_path() {
    let flags = ["", "--steps-in-flight 2 --page-size 4", "--tp-size 2 --pp-size 2"];
    let (unified, clusters) = tokio::join!(Process::worker("decode", ""), join_all(flags.map(Process::up)));
    let body = |seed: u32| {
        let grammar = [json!({"json_schema": place().to_string()}), json!({"regex": "^(é/|no)-\\d{3}$"}), json!({})];
        let sampling =
            json!({"sampling_seed": seed, "min_new_tokens": 40, "repetition_penalty": 1.0 + seed as f32 / 10.0});
        let limit = if seed % 3 == 2 { 40 } else { 600 };
        with(
            sampled(&prompt(seed, 40), limit),
            json!({"sampling_params": with(sampling, grammar[seed as usize % 3].clone())}),
        )
    };
    let bodies: Vec<Value> = (0..9).map(body).collect();
    let mut expected = Vec::new();
    for body in &bodies {
        expected.push(unified.generate(body).await);
    }
    for replies in expected.chunks(3) {
        assert_is_place(&replies[0]["text"]);
        let (word, digits) = replies[1]["text"].as_str().unwrap().split_once('-').unwrap();
        assert!(["é/", "no"].contains(&word) && digits.chars().count() == 3 && digits.chars().all(char::is_numeric));
        assert!(replies[..2].iter().all(|reply| reply["meta_info"]["finish_reason"]["type"] == "stop"));
    }
    for cluster in clusters {
        let replies = join_all(bodies.iter().map(|body| cluster.generate(body))).await;
        assert!(replies.iter().map(bits).eq(expected.iter().map(bits)));
        cluster.assert_clean().await;
    }
}

#[tokio::test]
async fn a_model_that_wants_only_white_space_still_finishes_its_json() {
    let server = Process::worker("decode", "").await;
    let spaces =
        server.ask("/tokenize", &json!({"prompt": [" ", "\n", "\t", "\r"], "add_special_tokens": false})).await;
    let bias: Value = spaces["tokens"].as_array().unwrap().iter().map(|ids| (ids[0].to_string(), 100)).collect();
    let greedy = json!({"x-guidance": {"whitespace_flexible": true}});
    let choice =
        choice(&server, &chat(1, with(schema_format(with(place(), greedy)), json!({"logit_bias": bias})))).await;
    assert_eq!(choice["finish_reason"], "stop");
    assert_is_place(&choice["message"]["content"]);

    let object = chat(1, json!({"response_format": {"type": "json_object"}, "max_tokens": 1, "n": 8}));
    let choices = server.ask(CHAT, &object).await["choices"].take();
    assert!(choices.as_array().unwrap().iter().all(|it| it["message"]["content"].as_str().unwrap().starts_with('{')));
}

#[tokio::test]
async fn a_stream_with_a_schema_and_penalties_outlives_its_worker() {
    let item = json!({"type": "array", "items": {"$ref": "#/$defs/day"}, "minItems": 3, "maxItems": 3});
    let schema = json!({"type": "array", "items": item, "minItems": 40, "maxItems": 40, "$defs": place()["$defs"]});
    let body = with(
        crate::survival_rig::long(),
        with(schema_format(schema), json!({"min_tokens": 0, "max_tokens": 1900, "n": 16, "echo": false})),
    );
    let (reference, (cluster, throttle)) =
        tokio::join!(references(std::slice::from_ref(&body)), Faults::throttled("up", "--decode 2"));
    let stream = open(&cluster, &body).await;
    let kill = async {
        eventually("each sample has ten tokens", async || {
            cluster.metric("decode", "baton_sampled_tokens_total").await >= 160
        })
        .await;
        Process::signal(pid(&busy_decoder(&cluster).await), libc::SIGKILL);
        drop(throttle);
    };
    let answer = tokio::join!(read(stream, &body), kill).0.unwrap();
    assert!(answer == reference[0] && moves(&cluster, "lost").await > 0);
    for sample in answer.as_array().unwrap() {
        assert_eq!(serde_json::from_str::<Vec<[u8; 3]>>(sample[0].as_str().unwrap()).unwrap().len(), 40);
    }
    cluster.assert_clean().await;
}

#[tokio::test]
async fn a_forced_call_is_length_at_every_limit_until_it_is_whole() {
    let cluster = Process::up("").await;
    let body = chat(3, tools(json!({"tool_choice": {"type": "function", "function": {"name": "go"}}})));
    let whole = cluster.ask(CHAT, &body).await;
    let (mut reasons, arguments) = (Vec::new(), "/message/tool_calls/0/function/arguments");
    for most in 1..=whole["usage"]["completion_tokens"].as_u64().unwrap() {
        let body = with(body.clone(), json!({"max_tokens": most}));
        let (choice, events) = tokio::join!(choice(&cluster, &body), cluster.stream(CHAT, &body));
        let deltas =
            events.iter().filter_map(|it| it.pointer("/choices/0/delta/tool_calls/0/function/arguments")?.as_str());
        let so_far = choice.pointer(arguments).map_or("", |it| it.as_str().unwrap());
        assert_eq!(
            (&*deltas.collect::<String>(), &events.last().unwrap()["choices"][0]["finish_reason"]),
            (so_far, &choice["finish_reason"])
        );
        assert_eq!(
            choice["finish_reason"],
            if serde_json::from_str::<Value>(so_far).is_ok() { "tool_calls" } else { "length" }
        );
        reasons.push(choice["finish_reason"].clone());
    }
    reasons.dedup();
    assert_eq!(reasons, ["length", "tool_calls"]);
    assert_is_place(whole["choices"][0].pointer(arguments).unwrap());
}

#[tokio::test]
async fn calls_that_are_required_or_strict_keep_to_their_schemas_in_every_form() {
    let (plain, others) =
        tokio::join!(Process::worker("decode", ""), join_all(["tagged", "listed", "llama"].map(with_template)));
    for server in others.iter().chain([&plain]) {
        let (mut names, mut contents) = (Vec::new(), 0);
        for seed in 0..12 {
            let choices = [json!({"tool_choice": "required"}), schema_format(place())];
            let fields =
                json!({"parallel_tool_calls": seed % 4 == 0, "chat_template_kwargs": {"enable_thinking": false}});
            let choice = choice(server, &chat(seed, with(tools(fields), choices[seed as usize % 2].clone()))).await;
            let Some(calls) = choice["message"]["tool_calls"].as_array() else {
                assert_eq!(seed % 2, 1, "{choice}");
                assert_is_place(&choice["message"]["content"]);
                contents += 1;
                continue;
            };
            assert!(choice["finish_reason"] == "tool_calls" && choice["message"]["content"].is_null(), "{choice}");
            assert!(calls.len() == 1 || seed % 4 == 0);
            for function in calls.iter().map(|call| &call["function"]) {
                match function["name"] == "go" {
                    true => assert_is_place(&function["arguments"]),
                    false => assert_eq!(
                        serde_json::from_str::<Value>(function["arguments"].as_str().unwrap()).unwrap(),
                        json!({})
                    ),
                }
                names.push(function["name"].as_str().unwrap().to_owned());
            }
        }
        assert!(
            contents > 0 && ["go", "stay"].iter().all(|name| names.iter().any(|it| it == name)),
            "{contents} {names:?}"
        );
        // With a free choice, prose is allowed.
        let free = choice(server, &chat(1, tools(json!({"parallel_tool_calls": false, "max_tokens": 8})))).await;
        assert!(free["message"]["content"].as_str().is_some_and(|text| !text.is_empty()), "{free}");
    }
}

#[tokio::test]
async fn a_schema_binds_the_answer_and_not_the_reasoning_before_it() {
    let server = with_template("tagged").await;
    let begun = chat(
        1,
        with(schema_format(place()), json!({"chat_template_kwargs": {"open_thought": true}, "max_tokens": 20})),
    );
    let message = choice(&server, &begun).await["message"].take();
    assert!(message["content"].is_null() && message["reasoning_content"].as_str().unwrap().len() > 10, "{message}");
    let choices =
        server.ask(CHAT, &chat(1, with(schema_format(place()), json!({"n": 16, "max_tokens": 12})))).await["choices"]
            .take();
    let thinks = |choice: &Value| choice["message"]["reasoning_content"].is_string();
    let (thinking, answering): (Vec<_>, Vec<_>) = choices.as_array().unwrap().iter().partition(|it| thinks(it));
    assert!(!thinking.is_empty() && !answering.is_empty());
    assert!(answering.iter().all(|it| it["message"]["content"].as_str().unwrap().starts_with('{')));
}

#[tokio::test]
async fn a_grammar_that_cannot_be_used_is_a_400_that_says_why_and_harms_no_worker() {
    let cluster = Process::up("").await;
    let before = cluster.workers().await;
    let tool =
        |parameters: Value| json!({"tools": [{"function": {"name": "f", "strict": true, "parameters": parameters}}]});
    for (fields, param, cause) in [
        (json!({"regex": "a", "continue_final_message": true}), "continue_final_message", "with regex"),
        (json!({"tools": [{"function": {"name": "f"}}, {"function": {"name": "f"}}]}), "tools", "two functions"),
        (json!({"response_format": {"json_schema": {"schema": {"type": "strnig"}}}}), "response_format", "strnig"),
        (json!({"regex": "(a"}), "regex", "unclosed group"),
        (json!({"regex": "a/\nstart: /b\\"}), "regex", "backslash"),
        (json!({"regex": format!("{}a{}", "(".repeat(2000), ")".repeat(2000))}), "regex", "cannot be used"),
        (json!({"regex": "a?".repeat(100_000)}), "regex", "the limit is 4096"),
        (tool(json!({"properties": {"a": {"anyOf": [{"pattern": "a?".repeat(2049)}]}}})), "tools", "the limit is 4096"),
        (schema_format(json!({"const": "a".repeat(300_000)})), "response_format", "the limit is 262144"),
        (json!({"regex": "a", "json_schema": "{}"}), "regex", "not both"),
        (json!({"json_schema": "[".repeat(100)}), "json_schema", "nested"),
        (schema_format(json!({"type": "strnig"})), "response_format", "strnig"),
        (schema_format(json!({"type": "integer", "minimum": 2, "maximum": 1})), "response_format", "nsatisfiable"),
        (schema_format(json!({"type": "array", "uniqueItems": true})), "response_format", "uniqueItems"),
        (schema_format(json!({"$ref": "other.json"})), "response_format", "other.json"),
        (tool(json!({"properties": {"a": {"items": {"uniqueItems": true}}}})), "tools", "uniqueItems"),
    ] {
        let (status, reply) = cluster.post(CHAT, &chat(1, fields)).await;
        let message = reply["error"]["message"].as_str().unwrap_or_default();
        assert!(status == 400 && reply["error"]["param"] == param && message.contains(cause), "{cause}: {reply:.600}");
        assert!(message.len() < 900 && !message.contains("%json"), "{message}");
    }
    // As deep as the limit on size allows. Each is served or refused.
    let chain = |links: usize, nesting: usize, wrap: fn(Value) -> Value| {
        let link =
            |at: usize| (0..nesting).fold(json!({"$ref": format!("#/$defs/{}", at + 1)}), |inner, _| wrap(inner));
        let defs =
            (0..links).map(|at| (at.to_string(), link(at))).chain([(links.to_string(), json!({"type": "string"}))]);
        schema_format(json!({"$ref": "#/$defs/0", "$defs": defs.collect::<Value>()}))
    };
    for fields in [
        chain(8000, 0, |inner| inner),
        chain(6000, 1, |inner| json!({"allOf": [inner]})),
        chain(450, 50, |inner| json!({"items": inner})),
        chain(400, 25, |inner| json!({"anyOf": [inner, {"enum": [1]}]})),
        json!({"regex": "a{1000000}"}),
        json!({"regex": ".?".repeat(2047) + "b"}),
        schema_format(json!({"const": "ab ".repeat(80_000)})),
        schema_format(json!({"enum": (0..20_000).map(|it| format!("v{it}")).collect::<Value>()})),
        json!({"regex": "(a|b)*a(a|b){2000}"}),
    ] {
        let (status, reply) = cluster.post(CHAT, &chat(1, with(fields, json!({"max_tokens": 20})))).await;
        let message = reply["error"]["message"].as_str().unwrap_or_default();
        assert!(status == 200 || status == 400 && message.contains("cannot be used"), "{reply}");
    }
    cluster.assert_clean().await;
    assert!(cluster.workers().await.iter().map(pid).eq(before.iter().map(pid)));
}

#[tokio::test]
async fn schemas_as_libraries_write_them_are_taken() {
    let server = Process::worker("decode", "").await;
    let draft = json!({"$schema": "http://json-schema.org/draft-07/schema#", "$ref": "#/definitions/A", "definitions": {"A": {"type": "object"}}});
    let loose = json!({"properties": {"not": {"type": "array", "uniqueItems": true, "items": {"pattern": "^(?!x).*$"}}}, "required": ["not"]});
    let strict = json!({"function": {"name": "g", "strict": true, "parameters": place()}});
    let annotated = schema_format(json!({"properties": {"format": {"type": "string", "format": "uuid4"}}}));
    let unlisted = json!({"properties": {"a": {"type": "string", "pattern": r"\bfoo\b"}}, "required": ["a", "b"]});
    for parameters in [draft, loose, unlisted, json!({"required": ["a"]})] {
        let tools = json!({"tools": [{"function": {"name": "f", "parameters": parameters}}, strict], "max_tokens": 2});
        for fields in [json!({"tool_choice": {"function": {"name": "f"}}}), json!({}), annotated.clone()] {
            server.ask(CHAT, &chat(1, with(tools.clone(), fields))).await;
        }
    }
}
