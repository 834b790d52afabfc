//! What one client's output and templates can take.

use baton_budget::{Budget, Limits};
use baton_request::ModelCard;
use baton_server::Options;
use serde_json::{Value, json};

use crate::rig::{CHAT, COMPLETIONS, GENERATE, Rig, answer, card, gathered, with};

async fn with_one_mib_for_replies(tokens: usize) -> Rig {
    let budget = Budget::new(Limits { reply_bytes: 1 << 20, ..Limits::default() });
    let script = move |request: &_| Ok(answer(request, &vec![50; tokens]));
    Rig::start(card(), Box::new(script), Options { budget, ..Options::default() }).await
}

#[tokio::test]
async fn a_reply_far_larger_than_the_memory_for_replies_is_sent_whole_or_streamed() {
    let rig = with_one_mib_for_replies(3).await;
    let body = json!({"prompt": vec![50; 100], "echo": true, "logprobs": 128, "n": 8});
    let response = rig.send(COMPLETIONS, &body).await;
    assert_eq!(response.content_length(), None);
    let text = response.text().await.unwrap();
    assert!(text.len() > 2 << 20, "{}", text.len());
    let whole: Value = serde_json::from_str(&text).unwrap();
    let mut events = rig.streamed(COMPLETIONS, &body).await;
    events.retain(|event| event["choices"][0]["index"] == 7);
    let top = gathered(&events, "/choices/0/logprobs/top_logprobs");
    assert!(top == whole["choices"][7]["logprobs"]["top_logprobs"] && top.as_array().unwrap().len() == 103);

    let body =
        json!({"input_ids": vec![50; 100], "return_logprob": true, "logprob_start_len": 0, "top_logprobs_num": 128});
    let (whole, events) = (rig.whole(GENERATE, &body).await, rig.streamed(GENERATE, &body).await);
    let top = |reply: &Value| reply["meta_info"]["input_top_logprobs"].clone();
    assert!(top(&whole) == top(events.last().unwrap()) && top(&whole)[99].as_array().unwrap().len() == 128);
}

#[tokio::test]
async fn logprobs_count_against_their_client_until_they_are_sent() {
    let rig = with_one_mib_for_replies(1000).await;
    let body = json!({"prompt": "a", "logprobs": 128, "max_tokens": 1000});
    let error = rig.refused(COMPLETIONS, &body, 429).await;
    assert!(error["message"].as_str().unwrap().contains("--reply-buffer-size"), "{error}");
    assert_eq!(rig.streamed(COMPLETIONS, &body).await.last().unwrap()["choices"][0]["finish_reason"], "length");
    rig.whole(COMPLETIONS, &with(&body, "max_tokens", 500)).await;
    rig.until_open(0).await;
}

#[tokio::test]
async fn a_client_that_leaves_in_the_middle_of_a_large_event_ends_its_answer() {
    let rig = Rig::new(card(), |request| Ok(answer(request, &[50])[..2].to_vec())).await;
    let body =
        json!({"prompt": vec![50; 250], "echo": true, "logprobs": 128, "n": 128, "max_tokens": 1, "stream": true});
    let mut response = rig.send(COMPLETIONS, &body).await;
    response.chunk().await.unwrap();
    drop(response);
    rig.until_open(0).await;
}

#[tokio::test]
async fn a_template_has_a_limit_on_its_steps_and_on_its_text() {
    let messages = vec![json!({"role": "user", "content": "a".repeat(100)}); 5000];
    for (inner, limit) in [("{% set x = b.role %}", "20000000 steps"), ("{{ b.content }}", "32 MiB")] {
        let template = format!("{{% for a in messages %}}{{% for b in messages %}}{inner}{{% endfor %}}{{% endfor %}}");
        let rig = Rig::new(ModelCard { chat_template: Some(template), ..card() }, |it| Ok(answer(it, &[]))).await;
        let error = rig.refused(CHAT, json!({"messages": messages}), 400).await;
        assert!(error["message"].as_str().unwrap().contains(limit), "{error}");
    }
}
