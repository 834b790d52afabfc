//! Chat templates.

use baton_request::ModelCard;
use serde_json::{Value, json};

use crate::rig::*;

async fn rig(template: Option<&str>) -> Rig {
    let card = ModelCard { chat_template: template.map(Into::into), ..card() };
    Rig::new(card, |request| Ok(answer(request, &[]))).await
}

fn hello() -> Value {
    json!({"messages": [{"role": "user", "content": " hi "}]})
}

#[tokio::test]
async fn text_parts_and_null_content_render_as_text() {
    let rig = Rig::saying("").await;
    let messages = json!([
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "<b>"}]},
        {"role": "assistant", "content": null, "tool_calls": []},
    ]);
    rig.whole(CHAT, &json!({"messages": messages})).await;
    let text = "<|im_start|>system\na<b><|im_end|>\n<|im_start|>assistant\n<|im_end|>\n<|im_start|>assistant\n";
    assert_eq!(rig.last_request().prompt, encode(text));
    assert_eq!(rig.last_request().stop.max_tokens, None);
}

#[tokio::test]
async fn templates_have_what_transformers_gives_them() {
    let template = "{{ bos_token }}\r\n  {% for m in messages %}\r\n  {%- generation %}\r\n\
        {{ m['content'].strip().upper() }}{% endgeneration -%}  {% endfor %}\n\
        {{ strftime_now('%Y') | length }}{{ mood }}{% if tools is none %}!{% endif %}";
    let rig = rig(Some(template)).await;
    rig.whole(CHAT, &with(&hello(), "chat_template_kwargs", json!({"mood": "?"}))).await;
    assert_eq!(rig.last_request().prompt, encode("<|im_start|>\nHI4?!"));
}

#[tokio::test]
async fn a_template_that_objects_is_broken_or_is_missing_refuses_chat_alone() {
    for (template, cause) in [
        (Some("{{ raise_exception('roles must alternate') }}"), "roles must alternate"),
        (Some("{% if %}"), "cannot be used"),
        (Some("{# nothing #}"), "no tokens"),
        (None, "no chat template"),
    ] {
        let rig = rig(template).await;
        let error = rig.refused(CHAT, hello(), 400).await;
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
        assert_eq!(error["param"], "messages");
        rig.whole(COMPLETIONS, &json!({"prompt": "x"})).await;
    }
}

#[tokio::test]
async fn prompts_have_the_tokens_that_transformers_gives_them() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/templates");
    let read = |name: &str| std::fs::read_to_string(format!("{folder}/{name}")).unwrap();
    let expected: Value = serde_json::from_str(&read("expected.json")).unwrap();
    for (name, all_tokens) in expected["tokens"].as_object().unwrap() {
        let special_tokens = serde_json::from_value(expected["special_tokens"].clone()).unwrap();
        let card = ModelCard { chat_template: Some(read(name)), special_tokens, context_length: 8192, ..card() };
        let rig = Rig::new(card, |request| Ok(answer(request, &[]))).await;
        let text =
            async |tokens| rig.whole("/detokenize", &json!({"tokens": tokens, "skip_special_tokens": false})).await;
        for (chat, tokens) in expected["chats"].as_array().unwrap().iter().zip(all_tokens.as_array().unwrap()) {
            rig.whole(CHAT, chat).await;
            let prompt = json!(rig.last_request().prompt);
            assert_eq!(text(prompt.clone()).await["text"], text(tokens.clone()).await["text"], "{name}");
            assert_eq!([&prompt, &rig.whole("/tokenize", chat).await["tokens"]], [tokens; 2], "{name}");
        }
    }
}
