//! What SGLang's router and tools need of the frontend. `ci/sglang-tools` runs the real ones.

use baton_server::Options;
use serde_json::{Value, json};

use crate::rig::*;

#[tokio::test]
async fn no_event_holds_the_bytes_that_end_a_stream() {
    const TEXT: &str = "a \\data: [DONE] b data: [DONE]";
    let rig = Rig::saying(TEXT).await;
    for (route, body, pointer) in [
        (GENERATE, json!({"text": "a", "stream": true}), "/text"),
        (COMPLETIONS, json!({"prompt": TEXT, "echo": true, "max_tokens": 0, "stream": true}), "/choices/0/text"),
    ] {
        let stream = rig.send(route, &body).await.text().await.unwrap();
        assert_eq!(stream.matches("data: [DONE]").count(), 1, "{stream}");
        assert!(rig.streamed(route, &body).await.iter().any(|event| event.pointer(pointer).unwrap() == TEXT));
    }
}

#[tokio::test]
async fn the_info_routes_give_the_model_and_how_it_was_launched_under_old_names_and_new() {
    let launch = json!({"model_path": "/models/tiny", "tp_size": 2}).as_object().unwrap().clone();
    let rig = Rig::start(card(), Box::new(|_| Ok(Vec::new())), Options { launch, ..Options::default() }).await;
    let get = async |route: String| serde_json::from_str::<Value>(&rig.get(&route).await.1).unwrap();
    for prefix in ["/", "/get_"] {
        let (server, model) = (get(format!("{prefix}server_info")).await, get(format!("{prefix}model_info")).await);
        let facts = ["model_path", "served_model_name", "tp_size", "context_length", "disaggregation_mode"];
        assert_eq!(json!(facts.map(|name| &server[name])), json!(["/models/tiny", "tiny", 2, CONTEXT, "decode"]));
        let facts = ["tokenizer_path", "served_model_name", "is_generation"];
        assert_eq!(json!(facts.map(|name| &model[name])), json!(["/models/tiny", "tiny", true]));
    }
    let error = rig.refused("/hicache/storage-backend/clear", "", 501).await;
    assert!(error["message"].as_str().unwrap().contains("--hicache-storage"));
}
