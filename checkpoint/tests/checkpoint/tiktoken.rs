//! A `tiktoken.model` in place of `tokenizer.json`, against the ids that the tiktoken package gives.

use std::fs;

use baton_checkpoint::{Checkpoint, CheckpointError};
use baton_fixtures::committed;
use baton_request::ModelCard;
use serde_json::{Value, json};

use crate::assert_refused;
use crate::mock_hub::MockHub;

/// `BATON_TEST_TIKTOKEN` names other records, such as those of a published vocabulary.
fn recorded(file: &str) -> Vec<u8> {
    let folder = std::env::var_os("BATON_TEST_TIKTOKEN").map_or(committed("kimi-tokenizer"), Into::into);
    fs::read(folder.join(file)).unwrap()
}

/// Downloads a model that has these files and no `tokenizer.json`, and finds it in the cache afterwards.
async fn card(ranks: &[u8], config: &[u8]) -> Result<ModelCard, CheckpointError> {
    let mut mock = MockHub::start().await;
    mock.repo().files.remove("tokenizer.json");
    mock.repo().files.extend([("tiktoken.model", ranks.to_vec()), ("tokenizer_config.json", config.to_vec())]);
    let folder = mock.hub.fetch("owner/model").await?;
    mock.hub.offline = true;
    assert_eq!(mock.hub.fetch("owner/model").await?, folder);
    Checkpoint::open(&folder)?.card("model", 1 << 20, 2048)
}

#[tokio::test]
async fn texts_have_tiktokens_ids_and_decode_to_themselves() {
    let card = card(&recorded("tiktoken.model"), &recorded("tokenizer_config.json")).await.unwrap();
    let tokenizer: tokenizers::Tokenizer = card.tokenizer.parse().unwrap();
    let cases: Vec<(String, Vec<u32>)> = serde_json::from_slice(&recorded("cases.json")).unwrap();
    assert!(cases.len() > 10);
    for (text, ids) in cases {
        assert_eq!(tokenizer.encode(&*text, true).unwrap().get_ids(), ids, "{text:?}");
        assert_eq!(tokenizer.decode(&ids, false).unwrap(), text);
    }
    assert!(card.eos_ids.contains(&tokenizer.token_to_id("[EOS]").unwrap()));
    let marked = tokenizer.encode("<think>a<|im_end|>", true).unwrap();
    assert_eq!(tokenizer.decode(marked.get_ids(), true).unwrap(), "<think>a");
}

#[tokio::test]
async fn a_damaged_file_and_another_class_of_tokenizer_are_refused_by_name() {
    let (ranks, config) = (recorded("tiktoken.model"), recorded("tokenizer_config.json"));
    for (ranks, expected) in
        [("YQ== 0\nYg== 2\n", "the rank 1"), ("not base64! 0\n", "the rank 0"), ("YQ== 0\n", "each byte as a token")]
    {
        assert_refused(card(ranks.as_bytes(), &config).await, expected);
    }
    for (key, value, expected) in [
        ("tokenizer_class", json!("QWenTokenizer"), "tokenizer_class \"QWenTokenizer\""),
        ("added_tokens_decoder", json!({"5": {"content": "x"}}), "has the id 5"),
    ] {
        let mut config: Value = serde_json::from_slice(&config).unwrap();
        config[key] = value;
        assert_refused(card(&ranks, config.to_string().as_bytes()).await, expected);
    }
}
