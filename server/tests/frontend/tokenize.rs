//! `/tokenize` and `/detokenize`.

use serde_json::json;

use crate::rig::*;

#[tokio::test]
async fn texts_and_lists_of_them_go_to_tokens_and_back() {
    let (rig, texts) = (Rig::saying("").await, ["día 🌦<|im_end|>", ""]);
    let tokens = texts.map(encode);
    let one = rig.whole("/tokenize", &json!({"prompt": texts[0], "add_special_tokens": false})).await;
    assert_eq!(one, json!({"tokens": tokens[0], "count": tokens[0].len(), "max_model_len": CONTEXT}));
    let many = rig.whole("/v1/tokenize", &json!({"prompt": texts, "add_special_tokens": false})).await;
    assert_eq!([&many["tokens"], &many["count"]], [&json!(tokens), &json!([tokens[0].len(), 0])]);

    assert_eq!(rig.whole("/detokenize", &json!({"tokens": tokens[0]})).await["text"], "día 🌦");
    let back = rig.whole("/v1/detokenize", &json!({"tokens": tokens, "skip_special_tokens": false})).await;
    assert_eq!(back["text"], json!(texts));
}

#[tokio::test]
async fn what_is_neither_is_refused_by_its_field() {
    let rig = Rig::saying("").await;
    for (route, body, field) in [
        ("/tokenize", json!({}), "prompt"),
        ("/tokenize", json!({"prompt": [1, 2]}), "prompt"),
        ("/detokenize", json!({"tokens": "a"}), "tokens"),
        ("/detokenize", json!({"tokens": [320]}), "tokens"),
        ("/detokenize", json!({"tokens": [-1]}), "tokens"),
    ] {
        assert_eq!(rig.refused(route, body, 400).await["param"], field);
    }
}
