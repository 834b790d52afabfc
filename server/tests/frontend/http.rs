//! What HTTP clients and proxies do to a request on its way.

use baton_request::ModelCard;
use baton_server::Options;
use serde_json::{Value, json};

use crate::clients::{rest, send};
use crate::rig::*;

#[tokio::test]
async fn a_request_is_served_however_it_is_framed() {
    let rig = Rig::saying("Yes").await;
    let body = json!({"prompt": "é", "stream": true}).to_string();
    let sized = format!("content-length: {}\r\n\r\n{body}", body.len());
    let chunked = format!("transfer-encoding: chunked\r\n\r\n{:x}\r\n{body}\r\n0\r\n\r\n", body.len());
    for (target, rest_of_request) in [
        ("/v1/completions HTTP/1.0", sized.clone()),
        ("http://localhost/v1/completions HTTP/1.1", sized.clone()),
        ("//v1//completions/?api-version=1 HTTP/1.1", sized.clone()),
        ("/v1/completions HTTP/1.1", chunked),
        ("/v1/completions HTTP/1.1", format!("expect: 100-continue\r\n{sized}")),
        ("/v1/completions HTTP/1.1", format!("connection: upgrade\r\nupgrade: h2c\r\nhttp2-settings: AA\r\n{sized}")),
        ("/v1/completions HTTP/1.1", format!("content-encoding: UTF-8\r\naccept-encoding: gzip, br\r\n{sized}")),
    ] {
        let request = format!("POST {target}\r\nhost: localhost\r\nconnection: close\r\n{rest_of_request}");
        let reply = rest(send(&rig, &request).await).await;
        let parts = ["200 OK", "x-accel-buffering: no", "data: [DONE]"];
        assert!(parts.iter().all(|part| reply.contains(part)), "{request}\n{reply}");
    }
}

#[tokio::test]
async fn a_compressed_body_and_a_wrong_base_url_are_named() {
    let rig = Rig::saying("").await;
    let call = rig.client.post(rig.url.clone() + CHAT).header("content-encoding", "zstd").body(vec![0; 1 << 20]);
    let response = call.send().await.unwrap();
    assert_eq!(response.status(), 415);
    assert!(response.text().await.unwrap().contains("zstd"));
    for route in ["/chat/completions", "/v1/v1/chat/completions"] {
        let error = rig.refused(route, " ".repeat(1 << 20), 404).await;
        assert!(
            error["message"].as_str().unwrap().ends_with("for /v1/chat/completions, correct the client's base URL")
        );
    }
    assert_eq!(rig.get("//flush_cache").await.0, 404);
}

#[tokio::test]
async fn the_model_is_found_by_its_name_escaped_or_not() {
    let rig = Rig::new(ModelCard { name: "owner/a model".into(), ..card() }, |it| Ok(answer(it, &[]))).await;
    let listed = serde_json::from_str::<Value>(&rig.get("/v1/models").await.1).unwrap()["data"][0].to_string();
    for id in ["owner/a%20model", "owner%2Fa%20model"] {
        assert_eq!(rig.get(&format!("/v1/models/{id}")).await, (200, listed.clone()));
    }
    let (status, text) = rig.get("/v1/models/another").await;
    assert!(status == 404 && text.contains("model_not_found"), "{text}");
}

#[tokio::test]
async fn incremental_events_of_generate_add_up_to_the_whole_reply() {
    let (script, options) =
        (encode("One é, two. Three"), Options { incremental_streaming: true, ..Options::default() });
    let rig = Rig::start(card(), Box::new(move |it| Ok(answer(it, &script))), options).await;
    let params = json!({"stop": ". T", "seed": 1});
    let body = json!({"text": "a b c", "sampling_params": params, "return_logprob": true, "top_logprobs_num": 2, "logprob_start_len": 0});
    let (whole, events) = (rig.whole(GENERATE, &body).await, rig.streamed(GENERATE, &body).await);
    assert_eq!((joined(&events, "/text").as_str(), &whole["text"]), ("One é, two", &json!("One é, two")));
    assert_eq!(
        (gathered(&events, "/output_ids"), events.len()),
        (whole["output_ids"].clone(), whole["output_ids"].as_array().unwrap().len())
    );
    for list in ["input_token_logprobs", "input_top_logprobs", "output_token_logprobs", "output_top_logprobs"] {
        assert_eq!(gathered(&events, &format!("/meta_info/{list}")), whole["meta_info"][list], "{list}");
    }
    assert_eq!(events.last().unwrap()["meta_info"]["completion_tokens"], whole["meta_info"]["completion_tokens"]);
}
