//! What reaches the service, and how several samples come back.

use baton_request::{Event, ModelCard, Namespace, Request, Sampling, SamplingDefaults, Stop};
use baton_server::Placement;
use serde_json::{Value, json};

use crate::rig::*;

#[tokio::test]
async fn every_sampling_field_reaches_the_service_on_every_route() {
    let rig = Rig::saying("1").await;
    let shared = json!({"temperature": 0.5, "top_k": 40.0, "top_p": 0.9, "min_p": 0.1, "frequency_penalty": 0.25,
        "presence_penalty": -0.5, "repetition_penalty": 1.5, "logit_bias": {"9": -3}, "stop_token_ids": [8]});
    let mut openai = shared.clone();
    let rest = json!({"seed": -2, "max_tokens": 99, "max_completion_tokens": 7, "min_tokens": 1, "cache_salt": "s",
        "extra_key": "k", "prompt": "x", "messages": [{"role": "user", "content": "x"}], "model": "any",
        "bootstrap_host": "127.0.0.1", "bootstrap_port": 9, "prefill": "127.0.0.1:9"});
    openai.as_object_mut().unwrap().extend(rest.as_object().unwrap().clone());
    let params = with(&with(&with(&shared, "sampling_seed", -2), "max_new_tokens", 7), "min_new_tokens", 1);
    let native = json!({"text": "x", "sampling_params": params, "cache_salt": "s", "extra_key": "k"});
    let sampling = Sampling {
        temperature: 0.5,
        top_k: 40,
        top_p: 0.9,
        min_p: 0.1,
        frequency_penalty: 0.25,
        presence_penalty: -0.5,
        repetition_penalty: 1.5,
        logit_bias: vec![(9, -3.0)],
        seed: u64::MAX - 1,
        sample: 0,
    };
    for (route, body) in [(CHAT, &openai), (COMPLETIONS, &openai), (GENERATE, &native)] {
        rig.whole(route, body).await;
        let (request, placement) = rig.seen().pop().unwrap();
        assert_eq!(request.sampling, sampling);
        assert_eq!(request.stop, Stop { max_tokens: Some(7), min_tokens: 1, ids: vec![8, EOS] });
        assert_eq!(
            request.namespace,
            Namespace { cache_salt: "s".into(), extra_key: "k".into(), ..Namespace::default() }
        );
        assert_eq!(placement, Placement::default());
    }
}

#[tokio::test]
async fn omitted_fields_take_the_cards_defaults_a_fresh_seed_and_a_budget_that_fits() {
    let sampling = SamplingDefaults { temperature: Some(0.6), top_k: Some(20), ..Default::default() };
    let rig = Rig::new(ModelCard { sampling, ..card() }, |request| Ok(answer(request, &[]))).await;
    rig.whole(COMPLETIONS, &json!({"prompt": "x"})).await;
    let first = rig.last_request();
    assert_eq!((first.sampling.temperature, first.sampling.top_k, first.stop.max_tokens), (0.6, 20, Some(16)));
    rig.whole(COMPLETIONS, &json!({"prompt": vec![5; CONTEXT - 3], "top_k": -1})).await;
    let second = rig.last_request();
    assert_eq!((second.sampling.top_k, second.stop.max_tokens), (0, Some(3)));
    assert_ne!(first.sampling.seed, second.sampling.seed);
}

#[tokio::test]
async fn null_acts_as_omitted() {
    let rig = Rig::saying("1").await;
    let sampling = "temperature top_k top_p min_p frequency_penalty presence_penalty repetition_penalty logit_bias n \
        stop stop_token_ids ignore_eos no_stop_trim skip_special_tokens max_new_tokens min_new_tokens regex";
    let top = "model stream stream_options max_tokens max_completion_tokens min_tokens logprobs top_logprobs echo \
        tools tool_choice response_format cache_salt extra_key best_of suffix rid return_logprob logprob_start_len \
        input_ids top_logprobs_num image_data chat_template_kwargs add_generation_prompt";
    let base = json!({"prompt": "x", "text": "x", "messages": [{"role": "user", "content": "x"}],
        "sampling_params": {"sampling_seed": 1}});
    let mut nulls = base.clone();
    sampling.split(' ').for_each(|field| nulls["sampling_params"][field] = Value::Null);
    sampling.split(' ').chain(top.split(' ')).for_each(|field| nulls[field] = Value::Null);
    for route in [CHAT, COMPLETIONS, GENERATE] {
        let seed = (route != GENERATE).then_some(1);
        rig.whole(route, &with(&base, "seed", seed)).await;
        let plain = rig.last_request();
        rig.whole(route, &with(&nulls, "seed", seed)).await;
        assert_eq!(Request { id: plain.id.clone(), ..rig.last_request() }, plain);
    }
}

#[tokio::test]
async fn two_prompts_of_four_samples_give_eight_choices_and_each_prompt_counts_once() {
    let digits = encode("0123456789");
    let rig = Rig::new(card(), move |request| {
        Ok(answer(request, &[digits[request.prompt.len()], digits[request.sampling.sample as usize]]))
    })
    .await;
    let prompts = json!([[5, 5, 5, 5, 5], [6, 6, 6, 6, 6, 6]]);
    let body = json!({"prompt": prompts, "n": 4, "seed": 3, "stream_options": {"include_usage": true}});
    let expected = ["50", "51", "52", "53", "60", "61", "62", "63"];
    let usage = json!({"prompt_tokens": 11, "completion_tokens": 16, "total_tokens": 27,
        "prompt_tokens_details": {"cached_tokens": 6}});
    let (whole, events) = (rig.whole(COMPLETIONS, &body).await, rig.streamed(COMPLETIONS, &body).await);
    for (request, placement) in rig.seen() {
        assert_eq!(placement.beside, (request.sampling.sample > 0).then_some(WORKER));
        assert_eq!(request.sampling.seed, 3);
    }
    let native = rig.whole(GENERATE, &json!({"input_ids": prompts, "sampling_params": {"n": 4}})).await;
    for (index, text) in expected.into_iter().enumerate() {
        let own: Vec<_> = events.iter().filter(|event| event["choices"][0]["index"] == index).cloned().collect();
        assert_eq!(joined(&own, "/choices/0/text"), text);
        assert_eq!(whole["choices"][index]["text"], text);
        assert_eq!(native[index]["text"], text);
        assert_eq!(native[index]["meta_info"]["cached_tokens"], 3);
    }
    assert_eq!(whole["usage"], usage);
    assert_eq!(events.last().unwrap()["usage"], usage);
    assert_eq!(events.last().unwrap()["choices"], json!([]));
}

#[tokio::test]
async fn a_generate_batch_takes_a_value_for_each_prompt_and_indexes_its_events() {
    let rig = Rig::saying("123").await;
    let body = json!({"text": ["a", "b"], "cache_salt": ["x", null],
        "sampling_params": [{"max_new_tokens": 1}, {"stop": "3"}]});
    let events = rig.streamed(GENERATE, &body).await;
    let last = |index: usize| events.iter().rfind(|event| event["index"] == index).unwrap();
    assert_eq!((&last(0)["text"], &last(1)["text"]), (&json!("1"), &json!("12")));
    assert_eq!(last(0)["meta_info"]["finish_reason"], json!({"type": "length", "length": 1}));
    assert_eq!(last(1)["meta_info"]["finish_reason"], json!({"type": "stop", "matched": "3"}));
    let salts: Vec<_> = rig.seen().into_iter().map(|(request, _)| request.namespace.cache_salt).collect();
    assert_eq!(salts, ["x", ""]);
}

#[tokio::test]
async fn a_client_that_leaves_frees_every_sample_in_any_phase() {
    for (events, open) in [(vec![], 2), (vec![Event::Started(Box::default())], 8)] {
        let rig = Rig::new(card(), move |_| Ok(events.clone())).await;
        for stream in [false, true] {
            let body = json!({"prompt": ["a", "b"], "n": 4, "stream": stream});
            tokio::select! {
                _ = async { rig.send(COMPLETIONS, body).await.bytes().await } => panic!("the answer has no end"),
                () = async {
                    rig.until_open(open).await;
                    assert_eq!(rig.get("/flush_cache").await.0, 400);
                } => {}
            }
            rig.until_open(0).await;
            assert!(rig.get("/flush_cache").await.1.starts_with("Cache flushed."));
        }
    }
}

#[tokio::test]
async fn a_request_id_is_passed_on_and_returned_and_the_request_is_counted() {
    baton_server::install_metrics();
    let rig = Rig::saying("1").await;
    let call = rig.client.put(rig.url.clone() + GENERATE).header("x-request-id", "abc-1").json(&json!({"text": "x"}));
    assert_eq!(call.send().await.unwrap().headers()["x-request-id"], "abc-1");
    assert_eq!(rig.last_request().id, "abc-1");
    let (_, metrics) = rig.get("/metrics").await;
    assert!(metrics.contains(r#"baton_http_requests_total{route="/generate",status="200"}"#), "{metrics}");
    assert!(metrics.contains("baton_http_response_seconds_bucket"), "{metrics}");
}
