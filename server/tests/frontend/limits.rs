//! Tenants' limits and usage, and priorities, on one server.

use std::sync::Arc;

use baton_request::Failure;
use baton_server::{ApiKey, ClientLimits, Keys, Options, TenantLimits, Tenants};
use serde_json::{Value, json};

use crate::rig::*;

const LIMITED: &str = "the-key-of-the-limited";
const FREE: &str = "the-key-of-the-unlimited";
const ADMIN: &str = "the-key-of-the-operator";

/// Its model says 300 tokens. It refuses a prompt that starts with 9, and is silent for ever after one that starts with 8.
/// It never finishes one that starts with 7.
async fn rig(limits: TenantLimits) -> Rig {
    let mut tenants = Tenants::default();
    [("limited", LIMITED), ("free", FREE)].iter().for_each(|(name, key)| tenants.add(name, key).unwrap());
    tenants.set_limits(|name| if name == "limited" { limits } else { TenantLimits::default() });
    let keys = Keys { tenants: Some(Arc::new(tenants)), admin: ApiKey::new(ADMIN), api: None };
    let options =
        Options { keys, limits: ClientLimits { choices: 16, ..ClientLimits::default() }, ..Options::default() };
    let script = |request: &baton_request::Request| match request.prompt[0] {
        9 => Err(Failure::Unavailable("no worker".into())),
        8 => Ok(answer(request, &[])[..1].to_vec()),
        7 => Ok(Vec::new()),
        _ => Ok(answer(request, &[50; 300])),
    };
    Rig::start(card(), Box::new(script), options).await
}

async fn send(rig: &Rig, key: &str, route: &str, body: Value) -> reqwest::Response {
    rig.client.post(rig.url.clone() + route).bearer_auth(key).json(&body).send().await.unwrap()
}

async fn complete(rig: &Rig, key: &str, prompt: &[u32], max_tokens: u32) -> u16 {
    let response = send(rig, key, COMPLETIONS, json!({"prompt": prompt, "max_tokens": max_tokens})).await;
    let status = response.status().as_u16();
    response.bytes().await.unwrap();
    status
}

#[tokio::test]
async fn all_apis_share_one_limit_and_say_when_to_come_back() {
    let rig = rig(TenantLimits { requests_per_minute: Some(2), cache_share: Some(0.5), ..Default::default() }).await;
    let chat = json!({"messages": [{"role": "user", "content": "a"}], "max_tokens": 1});
    assert_eq!(send(&rig, LIMITED, CHAT, json!({})).await.status(), 400);
    for route in [CHAT, "/v1/messages"] {
        assert_eq!(send(&rig, LIMITED, route, chat.clone()).await.status(), 200);
    }
    assert_eq!(rig.last_request().cache_share, Some(0.5));
    for (route, body) in [(CHAT, chat.clone()), ("/v1/messages", chat), ("/v1/responses", json!({"input": "a"}))] {
        let response = send(&rig, LIMITED, route, body).await;
        let seconds: u64 = response.headers()["retry-after"].to_str().unwrap().parse().unwrap();
        assert!(response.status() == 429 && (20..=30).contains(&seconds), "{route}: {seconds}");
        let error = response.json::<Value>().await.unwrap()["error"].take();
        assert!(error["type"] == "rate_limit_error" && error.to_string().contains("2 requests a minute"), "{error}");
    }
    assert_eq!((complete(&rig, FREE, &[5], 1).await, rig.last_request().cache_share), (200, None));
}

#[tokio::test]
async fn prompts_and_output_count_as_tokens_and_a_prompt_that_no_worker_took_does_not() {
    let rig = rig(TenantLimits { tokens_per_minute: Some(200), ..Default::default() }).await;
    assert_eq!(complete(&rig, LIMITED, &[5; 201], 1).await, 400);
    for _ in 0..3 {
        assert_eq!(complete(&rig, LIMITED, &[9; 150], 1).await, 503);
    }
    assert_eq!([complete(&rig, LIMITED, &[5; 150], 1).await, complete(&rig, LIMITED, &[5; 150], 1).await], [200, 429]);
    assert_eq!([complete(&rig, LIMITED, &[5], 300).await, complete(&rig, LIMITED, &[5], 1).await], [200, 429]);
}

#[tokio::test]
async fn a_prompt_counts_though_its_client_leaves_before_the_first_token() {
    let rig = rig(TenantLimits { tokens_per_minute: Some(200), ..Default::default() }).await;
    let metrics = async || {
        rig.client.get(rig.url.clone() + "/metrics").bearer_auth(LIMITED).send().await.unwrap().text().await.unwrap()
    };
    let until = async |line: &str| while !metrics().await.contains(line) {};
    tokio::select! {
        _ = complete(&rig, LIMITED, &[7; 150], 1) => unreachable!(),
        () = until("baton_tenant_requests_total{tenant=\"limited\"} 1") => {}
    }
    let counted = until("baton_tenant_prompt_tokens_total{tenant=\"limited\"} 150");
    tokio::time::timeout(std::time::Duration::from_secs(20), counted).await.unwrap();
    assert_eq!(complete(&rig, LIMITED, &[5; 150], 1).await, 429);
}

#[tokio::test]
async fn a_tenant_leaves_others_some_of_the_concurrent_requests() {
    let (rig, mut streams) = (rig(TenantLimits::default()).await, Vec::new());
    assert_eq!(send(&rig, LIMITED, COMPLETIONS, json!({"prompt": [5], "n": 16})).await.status(), 429);
    for _ in 0..16 {
        streams.push(send(&rig, LIMITED, COMPLETIONS, json!({"prompt": [8], "stream": true})).await);
    }
    assert_eq!(streams.iter().filter(|it| it.status() == 429).count(), 1);
    assert_eq!(complete(&rig, FREE, &[5], 1).await, 200);
}

#[tokio::test]
async fn a_tenants_usage_is_shown_to_it_and_to_the_operator_alone() {
    let rig = rig(TenantLimits { requests_per_minute: Some(1), ..Default::default() }).await;
    assert_eq!([complete(&rig, LIMITED, &[5; 9], 4).await, complete(&rig, LIMITED, &[5], 1).await], [200, 429]);
    for (key, sees) in [(ADMIN, [true, true]), (LIMITED, [true, false]), (FREE, [false, true]), ("", [false, false])] {
        let response = rig.client.get(rig.url.clone() + "/metrics").bearer_auth(key).send().await.unwrap();
        let text = response.text().await.unwrap();
        assert_eq!(["tenant=\"limited\"", "tenant=\"free\""].map(|label| text.contains(label)), sees);
        for (name, count) in
            [("requests", 1), ("limited_requests", 1), ("prompt_tokens", 9), ("cached_tokens", 3), ("output_tokens", 4)]
        {
            assert_eq!(text.contains(&format!("baton_tenant_{name}_total{{tenant=\"limited\"}} {count}\n")), sees[0]);
        }
    }
}

#[tokio::test]
async fn every_route_passes_a_priority_on() {
    let (rig, messages) = (Rig::saying("").await, json!([{"role": "user", "content": "a"}]));
    for (route, body) in [
        (CHAT, json!({"messages": messages})),
        ("/v1/messages", json!({"messages": messages, "max_tokens": 1})),
        ("/v1/responses", json!({"input": "a"})),
        (COMPLETIONS, json!({"prompt": ["a", "b"]})),
        (GENERATE, json!({"text": "a"})),
    ] {
        rig.whole(route, &with(&body, "priority", -7)).await;
        assert_eq!(rig.last_request().priority, -7, "{route}");
        assert_eq!(rig.refused(route, with(&body, "priority", 0.5), 400).await["param"], "priority");
    }
}
