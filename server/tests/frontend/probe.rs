//! `/probe`.

use baton_request::Namespace;
use baton_server::{LinkError, WorkerClient};
use serde_json::json;

use crate::rig::*;

#[tokio::test]
async fn a_probe_looks_up_the_tokens_that_the_same_body_would_generate_from() {
    let rig = Rig::saying("1").await;
    for (route, body) in [
        (GENERATE, json!({"text": "Name three rivers.", "cache_salt": "s"})),
        (GENERATE, json!({"input_ids": [5, 6, 7], "extra_key": "k", "sampling_params": {"max_new_tokens": 1}})),
        (CHAT, json!({"messages": [{"role": "user", "content": "Hi"}], "add_generation_prompt": false})),
    ] {
        rig.whole(route, &body).await;
        let generated = rig.last_request();
        let reply = rig.whole(PROBE, &body).await;
        let probed = rig.last_request();
        assert_eq!((&probed.prompt, &probed.namespace, &*probed.id), (&generated.prompt, &generated.namespace, ""));
        let worker = json!({"url": "here", "role": "decode", "cached_tokens": {"device": 1, "host": 2, "storage": 3}});
        assert_eq!(reply, json!({"prompt_tokens": generated.prompt.len(), "workers": [worker]}));
    }
}

#[tokio::test]
async fn a_probe_needs_one_prompt_that_the_model_could_take() {
    let rig = Rig::saying("").await;
    for (body, field) in [
        (json!({}), "text"),
        (json!({"text": "a", "input_ids": [1]}), "text"),
        (json!({"text": ["a", "b"]}), "text"),
        (json!({"input_ids": []}), "input_ids"),
        (json!({"input_ids": [320]}), "input_ids"),
        (json!({"input_ids": vec![1; CONTEXT + 1]}), "input_ids"),
        (json!({"messages": []}), "messages"),
    ] {
        assert_eq!(rig.refused(PROBE, body, 400).await["param"], field);
    }
    assert!(rig.seen().is_empty());
}

#[tokio::test]
async fn a_probe_crosses_the_link_unchanged_and_only_with_the_secret() {
    let rig = Rig::saying("").await;
    let link = |token| WorkerClient::new(&rig.url.parse().unwrap(), token, TEST_TIMEOUT).unwrap();
    let namespace = Namespace { cache_salt: "\u{1f}é".into(), extra_key: "k".into(), ..Namespace::default() };
    assert!(matches!(link("").probe(&[4, 5], &namespace).await, Err(LinkError::SecretRefused)));
    assert_eq!(link(LINK_TOKEN).probe(&[4, 5], &namespace).await.unwrap(), HELD);
    assert_eq!((rig.last_request().prompt, rig.last_request().namespace), (vec![4, 5], namespace));
}
