//! Detokenizing, stopping and logprobs.

use baton_request::ModelCard;
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use crate::rig::*;

/// The text and finish reason of a completion, which must be the same streamed and whole.
async fn complete(rig: &Rig, body: &Value) -> (String, String) {
    let whole = [rig.whole(COMPLETIONS, body).await];
    let read = |events: &[Value]| (joined(events, "/choices/0/text"), joined(events, "/choices/0/finish_reason"));
    assert_eq!(read(&rig.streamed(COMPLETIONS, body).await), read(&whole), "{body}");
    read(&whole)
}

#[tokio::test]
async fn every_substring_as_a_stop_string_cuts_the_text_at_its_first_occurrence() {
    // The fixture has no merges, so its numbered fillers stand in for tokens of several characters.
    let text = "a<260>é<261><260>b";
    let script = [encode("a"), vec![260], encode("é"), vec![261, 260], encode("b")].concat();
    let rig = Rig::new(card(), move |request| Ok(answer(request, &script))).await;
    let bounds: Vec<usize> = (0..=text.len()).filter(|&at| text.is_char_boundary(at)).collect();
    for (i, &start) in bounds.iter().enumerate() {
        for &end in bounds[i + 1..].iter().take(8) {
            let stop = &text[start..end];
            let at = text.find(stop).unwrap();
            let body = json!({"prompt": "x", "max_tokens": 99, "stop": ["zz", stop]});
            assert_eq!(complete(&rig, &body).await, (text[..at].into(), "stop".into()));
            assert_eq!(complete(&rig, &with(&body, "no_stop_trim", true)).await.0, text[..at + stop.len()]);
        }
    }
    rig.until_open(0).await;
}

#[tokio::test]
async fn a_near_miss_at_the_end_is_flushed() {
    let rig = Rig::saying("one two").await;
    let body = json!({"prompt": "x", "stop": "two!"});
    assert_eq!(complete(&rig, &body).await, ("one two".into(), "length".into()));
}

#[tokio::test]
async fn stop_strings_wait_for_min_tokens() {
    let rig = Rig::saying("1.2.3.4").await;
    assert_eq!(complete(&rig, &json!({"prompt": "x", "stop": ".", "min_tokens": 3})).await.0, "1.2");
}

#[tokio::test]
async fn stop_tokens_and_special_tokens_are_hidden_unless_asked_for() {
    let rig = Rig::saying("1<|im_start|>2<|im_end|>3").await;
    let three = encode("3");
    for (options, text, reason) in [
        (json!({}), "12", "stop"),
        (json!({"ignore_eos": true}), "123", "length"),
        (json!({"skip_special_tokens": false}), "1<|im_start|>2", "stop"),
        (json!({"skip_special_tokens": false, "no_stop_trim": true}), "1<|im_start|>2<|im_end|>", "stop"),
        (json!({"ignore_eos": true, "stop_token_ids": three}), "12", "stop"),
    ] {
        assert_eq!(complete(&rig, &with(&options, "prompt", "x")).await, (text.into(), reason.into()), "{options}");
    }
}

#[tokio::test]
async fn a_character_split_over_tokens_is_never_streamed_broken_and_logprobs_keep_its_bytes() {
    let crabs = "🦀🦀🦀";
    assert_eq!(encode(crabs).len(), 12);
    let rig = Rig::saying(crabs).await;
    for count in 1..=12 {
        let body = json!({"messages": [{"role": "user", "content": "x"}], "max_tokens": count, "logprobs": true});
        let (whole, events) = (rig.whole(CHAT, &body).await, rig.streamed(CHAT, &body).await);
        let (choice, bytes) = (&whole["choices"][0], &crabs.as_bytes()[..count]);
        assert_eq!(choice["message"]["content"], *String::from_utf8_lossy(bytes));
        assert_eq!(choice["message"]["content"], joined(&events, "/choices/0/delta/content"));
        assert_eq!(choice["logprobs"]["content"], gathered(&events, "/choices/0/logprobs/content"));
        assert_eq!(gathered(choice["logprobs"]["content"].as_array().unwrap(), "/bytes"), json!(bytes));
        assert_eq!(joined(&events, "/choices/0/delta/role"), "assistant");
    }
}

fn sentencepiece_card(decoder: Value) -> ModelCard {
    let pieces = ["<unk>", "<s>", "</s>", "▁", "H", "i", "▁H", "▁Hi", "<0xC3>", "<0xA9>"];
    let vocab: serde_json::Map<_, _> = pieces.iter().zip(0..).map(|(&piece, id)| (piece.into(), json!(id))).collect();
    let bos = json!({"id": 1, "content": "<s>", "special": true, "single_word": false, "lstrip": false,
        "rstrip": false, "normalized": false});
    let tokenizer = json!({
        "added_tokens": [bos],
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
        "post_processor": {"type": "TemplateProcessing", "pair": [],
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}},
        "decoder": decoder,
        "model": {"type": "BPE", "vocab": vocab, "merges": [["▁", "H"], ["▁H", "i"]], "byte_fallback": true},
    });
    ModelCard { tokenizer: tokenizer.to_string(), chat_template: Some("<s>{{ messages[0].content }}".into()), ..card() }
}

#[tokio::test]
async fn sentencepiece_strips_a_space_only_at_the_start_of_a_text_and_adds_its_bos_once() {
    let llama = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0}]});
    let metaspace = json!({"type": "Sequence", "decoders": [
        {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}, {"type": "ByteFallback"}]});
    const SCRIPT: &[u32] = &[7, 8, 9, 7];
    for card in [llama, metaspace].map(sentencepiece_card) {
        let alone = Tokenizer::from_bytes(&card.tokenizer).unwrap().decode(SCRIPT, true).unwrap();
        assert_eq!(alone, "Hié Hi");
        let rig = Rig::new(card, |request| Ok(answer(request, SCRIPT))).await;
        assert_eq!(complete(&rig, &json!({"prompt": "Hi Hi"})).await.0, " Hié Hi");
        assert_eq!(rig.last_request().prompt, [1, 7, 7]);
        assert_eq!(complete(&rig, &json!({"prompt": [1]})).await.0, alone);
        assert_eq!(complete(&rig, &json!({"prompt": [1, 7], "echo": true})).await.0, "Hi Hié Hi");
        let chat = rig.whole(CHAT, &json!({"messages": [{"role": "user", "content": "Hi"}]})).await;
        assert_eq!(chat["choices"][0]["message"]["content"], alone);
        assert_eq!(rig.last_request().prompt.iter().filter(|&&id| id == 1).count(), 1);
    }
}

#[tokio::test]
async fn a_decoder_that_we_cannot_follow_is_named_and_makes_the_server_unhealthy() {
    let card = sentencepiece_card(json!({"type": "WordPiece", "prefix": "##", "cleanup": true}));
    let (status, text) = Rig::new(card, |_| unreachable!()).await.get("/health").await;
    assert!(status == 503 && text.contains("WordPiece"), "{status} {text}");
}

#[tokio::test]
async fn echo_gives_every_prompt_token_an_entry_with_exact_bits() {
    let rig = Rig::saying("45").await;
    let body = json!({"prompt": "1é3", "echo": true, "logprobs": 5});
    let (whole, events) = (rig.whole(COMPLETIONS, &body).await, rig.streamed(COMPLETIONS, &body).await);
    let logprobs = &whole["choices"][0]["logprobs"];
    assert_eq!(complete(&rig, &body).await.0, "1é345");
    assert_eq!(logprobs["tokens"], json!(["1", "bytes:\\xc3", "bytes:\\xa9", "3", "4", "5"]));
    assert_eq!(logprobs["text_offset"], json!([0, 1, 1, 2, 3, 4]));
    let expected = encode("é345").into_iter().map(|id| Some(f64::from(logprob(id))));
    assert_eq!(logprobs["token_logprobs"], json!([None].into_iter().chain(expected).collect::<Vec<_>>()));
    assert!(logprobs["top_logprobs"][0].is_null());
    assert!((1..6).all(|at| logprobs["top_logprobs"][at].as_object().unwrap().len() == 5 + 1));
    for (field, list) in logprobs.as_object().unwrap() {
        assert_eq!(*list, gathered(&events, &format!("/choices/0/logprobs/{field}")));
    }
    assert_eq!(complete(&rig, &with(&body, "max_tokens", 0)).await, ("1é3".into(), "length".into()));
}

#[tokio::test]
async fn generate_reports_triples_from_logprob_start_len_and_where_the_prompt_came_from() {
    let rig = Rig::saying("1<|im_end|>").await;
    let (one, triple) = (encode("1")[0], |id: u32| json!([f64::from(logprob(id)), id, null]));
    let body = json!({"input_ids": [10, 11, 12], "return_logprob": true, "top_logprobs_num": 1, "rid": "mine"});
    let body = with(&body, "sampling_params", json!({"sampling_seed": -7}));
    for (start, expected) in [
        (-1, json!([])),
        (0, json!([[null, 10, null], triple(11), triple(12)])),
        (2, json!([triple(12)])),
        (3, json!([])),
    ] {
        let meta = rig.whole(GENERATE, &with(&body, "logprob_start_len", start)).await["meta_info"].take();
        assert_eq!(meta["input_token_logprobs"], expected);
        assert_eq!(meta["input_top_logprobs"].as_array().unwrap().len(), expected.as_array().unwrap().len());
    }
    let (mut whole, mut last) = (rig.whole(GENERATE, &body).await, rig.streamed(GENERATE, &body).await.pop().unwrap());
    for reply in [&mut whole, &mut last] {
        assert!(reply["meta_info"].as_object_mut().unwrap().remove("e2e_latency").unwrap().is_f64());
    }
    let meta = json!({
        "id": "mine", "finish_reason": {"type": "stop", "matched": EOS}, "prompt_tokens": 3, "completion_tokens": 2,
        "cached_tokens": 3, "cached_tokens_details": {"device": 1, "host": 2, "storage": 0, "peer": 0},
        "transferred_tokens": 4, "input_token_logprobs": [], "input_top_logprobs": [],
        "output_token_logprobs": [triple(one), triple(EOS)], "output_token_logprobs_length": 2,
        "output_top_logprobs": [[triple(40)], [triple(40)]],
        "spec_accept_length": 1.0, "weight_version": "", "weight_versions": [{"version": "", "start": 0, "end": 2}],
        "seed": -7, "system_fingerprint": baton_server::system_fingerprint(&card(), Default::default()),
    });
    assert_eq!(whole, json!({"text": "1", "output_ids": [one, EOS], "meta_info": meta}));
    assert_eq!(last, whole);
}
