//! `kv_hints`. The service here only records them, so nothing is dialled.

use baton_request::PeerHint;
use serde_json::{Value, json};

use crate::rig::*;

fn action(ids: &[u64]) -> Value {
    let payload = json!({"source_control_endpoint": "tcp://127.0.0.1:9", "block_hashes": ids});
    json!({"action_id": "a", "action_type": "kv.fetch", "action_version": "1.0", "payload": payload})
}

fn envelope(actions: &[Value]) -> Value {
    json!({"protocol_version": "0.1", "message_id": "m", "actions": actions})
}

fn hint(ids: &[u64]) -> Option<PeerHint> {
    Some(PeerHint { peer: "127.0.0.1:9".parse().unwrap(), ids: ids.into() })
}

/// The hints that the service gets for `body`, in order.
async fn given(rig: &Rig, route: &str, body: Value) -> Vec<Option<PeerHint>> {
    let before = rig.seen().len();
    rig.whole(route, &body).await;
    rig.seen().drain(before..).map(|(request, _)| request.hint).collect()
}

#[tokio::test]
async fn a_hint_reaches_each_prompts_first_sample_on_every_route() {
    let rig = Rig::saying("1").await;
    let (one, two) = (envelope(&[action(&[u64::MAX, 0])]), envelope(&[action(&[2])]));
    let (first, second) = (hint(&[u64::MAX, 0]), hint(&[2]));
    let body = json!({"text": ["a", "b", "c"], "kv_hints": [one, null, two]});
    assert_eq!(given(&rig, GENERATE, body).await, [first, None, second.clone()]);
    let body = json!({"prompt": ["a", "b"], "kv_hints": two});
    assert_eq!(given(&rig, COMPLETIONS, body).await, [second.clone(), second.clone()]);
    let body = json!({"messages": [{"role": "user", "content": "a"}], "n": 2, "kv_hints": two});
    assert_eq!(given(&rig, CHAT, body).await, [second, None]);
}

#[tokio::test]
async fn what_cannot_be_used_is_skipped_and_the_first_usable_action_wins() {
    let rig = Rig::saying("1").await;
    let altered = |field, value: Value| with(&action(&[1]), "payload", with(&action(&[1])["payload"], field, value));
    let endpoints = ["127.0.0.1:9", "http://127.0.0.1:9", "tcp://127.0.0.1", "tcp://127.0.0.1:0", "tcp://:9", ""];
    let ids = [json!([]), json!([-1]), json!([1.5]), json!(["1"]), json!([1e20]), json!(1), json!(null)];
    let others = [
        with(&action(&[1]), "action_type", "kv.evict"),
        with(&action(&[1]), "action_version", "2.0"),
        with(&action(&[1]), "payload", "text"),
        with(&action(&[1]), "payload", Value::Null),
        altered("mode", json!("move")),
        altered("no_retain", json!(true)),
        altered("no_retain", json!(0)),
    ];
    let endpoints = endpoints.map(|endpoint| altered("source_control_endpoint", json!(endpoint)));
    for useless in endpoints.into_iter().chain(ids.map(|ids| altered("block_hashes", ids))).chain(others) {
        let body = json!({"text": "a", "kv_hints": envelope(&[useless.clone(), action(&[2]), action(&[3])])});
        assert_eq!(given(&rig, GENERATE, body).await, [hint(&[2])], "{useless}");
    }
    for usable in [altered("mode", json!("copy")), altered("no_retain", json!(false)), altered("new", json!(1))] {
        assert_eq!(given(&rig, GENERATE, json!({"text": "a", "kv_hints": envelope(&[usable])})).await, [hint(&[1])]);
    }
    let later = with(&envelope(&[action(&[1])]), "protocol_version", "0.2");
    for empty in [later, envelope(&[]), with(&envelope(&[]), "actions", Value::Null), Value::Null] {
        assert_eq!(given(&rig, GENERATE, json!({"text": "a", "kv_hints": empty})).await, [None]);
    }
}

#[tokio::test]
async fn a_malformed_or_oversized_envelope_refuses_the_whole_request() {
    let rig = Rig::saying("1").await;
    let good = envelope(&[action(&[1])]);
    for (hints, expected) in [
        (json!("text"), "an envelope"),
        (json!({}), "protocol_version is required"),
        (with(&good, "protocol_version", 0.1), "protocol_version"),
        (with(&good, "message_id", Value::Null), "message_id is required"),
        (with(&good, "actions", action(&[1])), "actions"),
        (envelope(&[action(&[1]), json!(7)]), "an action"),
        (envelope(&[with(&action(&[1]), "action_id", Value::Null)]), "action_id is required"),
        (json!([good, good]), "2 items for 9 prompts"),
        (envelope(&vec![action(&[1]); 65]), "the limit is 64"),
        (envelope(&[action(&vec![1; 131_073])]), "the limit is 131072"),
        (envelope(&[action(&vec![1; 131_072])]), "the limit is 1048576"),
    ] {
        let error = rig.refused(GENERATE, json!({"text": vec!["a"; 9], "kv_hints": hints}), 400).await;
        assert!(error["param"] == "kv_hints" && error["message"].as_str().unwrap().contains(expected), "{error}");
    }
    assert!(rig.seen().is_empty());
}
