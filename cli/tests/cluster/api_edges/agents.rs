//! The Responses and Messages APIs on real processes.

use serde_json::{Value, json};

use crate::harness::{Api, Process, eventually, with};

const RESPONSES: &str = "/v1/responses";

#[tokio::test]
async fn three_apis_give_one_answer_from_one_cache() {
    let cluster = Process::up("").await;
    let messages = json!([{"role": "user", "content": "The baton passes from one runner to the next. ".repeat(4)}]);
    let body = |fields| with(json!({"temperature": 0.8, "seed": 7, "ignore_eos": true}), fields);
    let chat = body(json!({"messages": messages, "max_tokens": 24}));
    let first = cluster.ask("/v1/chat/completions", &chat).await;
    let response = cluster.ask(RESPONSES, &body(json!({"input": messages, "max_output_tokens": 24}))).await;
    let message = cluster.ask("/v1/messages", &chat).await;
    let text = &first["choices"][0]["message"]["content"];
    assert_eq!([&response["output"][0]["content"][0]["text"], &message["content"][0]["text"]], [text; 2]);
    let whole_pages = (first["usage"]["prompt_tokens"].as_u64().unwrap() - 1) / 16 * 16;
    for cached in
        [&response["usage"]["input_tokens_details"]["cached_tokens"], &message["usage"]["cache_read_input_tokens"]]
    {
        assert!(cached.as_u64().unwrap() >= whole_pages && whole_pages > 0, "{cached} of {whole_pages}");
    }
}

/// Goes on from `previous`, which must have been remembered.
async fn turn(router: &Api, previous: &Value) -> Value {
    let body = json!({"input": "Go on.", "max_output_tokens": 2, "previous_response_id": previous["id"]});
    let response = router.ask(RESPONSES, &body).await;
    assert!(response["usage"]["input_tokens"].as_u64() > previous["usage"]["input_tokens"].as_u64());
    assert_eq!(response["store"], true);
    response
}

fn route_of(response: &Value) -> String {
    format!("{RESPONSES}/{}", response["id"].as_str().unwrap())
}

#[tokio::test]
async fn stored_responses_agree_across_routers_and_outlive_a_router_and_a_worker() {
    let start = || Process::worker("decode", "");
    let (a, b, c) = tokio::join!(start(), start(), start());
    let workers = [&a, &b, &c];
    let (first, second) = (Process::router(&[], &workers).await, Process::router(&[], &[&c, &b, &a]).await);
    let copies = async |response: &Value| {
        let statuses =
            futures_util::future::join_all(workers.map(async |it| it.get(&route_of(response)).await.0)).await;
        statuses.into_iter().filter(|&status| status == 200).count()
    };
    let mut responses = vec![turn(&first, &Value::Null).await];
    for router in [&second, &first].repeat(4) {
        responses.push(turn(router, responses.last().unwrap()).await);
        assert_eq!(copies(responses.last().unwrap()).await, 2);
    }
    let deleted = responses.remove(0);
    let reply = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .build()
        .unwrap()
        .delete(second.url().to_owned() + &route_of(&deleted));
    assert_eq!(reply.send().await.unwrap().status(), 200);
    assert_eq!((first.get(&route_of(&deleted)).await.0, copies(&deleted).await), (404, 0));

    drop((first, a));
    for response in &responses {
        assert_eq!(second.get(&route_of(response)).await, (200, response.to_string()));
    }
    eventually("the router knows of the loss", async || second.get(&route_of(&deleted)).await.0 == 404).await;
    let restarted = Process::router(&[], &[&b, &c]).await;
    turn(&second, &turn(&restarted, responses.last().unwrap()).await).await;
}
