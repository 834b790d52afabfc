use std::collections::BTreeMap;

use baton_request::{ModelCard, SamplingDefaults};
use serde_json::{Value, json};

use crate::assert_refused;
use crate::folder::{Folder, TOKENIZER, config};

fn card(folder: &Folder) -> ModelCard {
    folder.open().unwrap().card("model", 32000, 2048).unwrap()
}

#[test]
fn the_template_comes_from_the_most_specific_file() {
    let folder = Folder::new();
    assert_eq!(card(&folder).chat_template, None);
    let named = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]);
    let folder = folder.with_json("tokenizer_config.json", json!({"chat_template": named}));
    assert_eq!(card(&folder).chat_template.unwrap(), "listed");
    assert_eq!(card(&folder).tool_use_template.unwrap(), "tools");
    let folder = folder.with_json("chat_template.json", json!({"chat_template": "json"}));
    assert_eq!(card(&folder).chat_template.unwrap(), "json");
    assert_eq!(card(&folder.with("chat_template.jinja", "jinja")).chat_template.unwrap(), "jinja");
}

#[test]
fn end_tokens_may_be_in_the_config_of_the_text_model() {
    let folder = Folder::new().with_json("config.json", json!({"text_config": {"eos_token_id": [7, 9]}}));
    assert_eq!(card(&folder).eos_ids, [7, 9]);
}

#[test]
fn special_tokens_may_be_strings_or_objects_in_either_file() {
    let folder = Folder::new()
        .with_json("special_tokens_map.json", json!({"bos_token": "old", "unk_token": {"content": "?"}}))
        .with_json("tokenizer_config.json", json!({"bos_token": "</s>", "pad_token": null, "add_bos_token": true}));
    let expected = [("bos_token", "</s>"), ("unk_token", "?")].map(|(key, text)| (key.to_owned(), text.to_owned()));
    assert_eq!(card(&folder).special_tokens, BTreeMap::from(expected));
}

#[test]
fn every_file_adds_its_end_tokens() {
    for (eos_token, expected) in [("</s>", [1, 2, 7]), ("<end>", [1, 2, 5])] {
        let folder = Folder::new()
            .with_config(json!({"eos_token_id": 2}))
            .with_json("generation_config.json", json!({"eos_token_id": [2, 1, -1, 32000]}))
            .with_json("tokenizer_config.json", json!({"eos_token": {"content": eos_token}}));
        assert_eq!(card(&folder).eos_ids, expected);
    }
}

#[test]
fn sampling_defaults_come_from_the_generation_config_and_are_checked() {
    let with = |generation| Folder::new().with_json("generation_config.json", generation);
    let expected = SamplingDefaults { temperature: Some(0.6), top_p: Some(0.9), ..Default::default() };
    assert_eq!(card(&with(json!({"temperature": 0.6, "top_p": 0.9, "top_k": 0}))).sampling, expected);
    assert_refused(with(json!({"top_p": 1.5})).open().unwrap().card("model", 32000, 2048), "top_p cannot be 1.5");
}

#[test]
fn files_saved_on_windows_read_like_clean_ones() {
    let saved_as = |save: fn(&str) -> Vec<u8>| {
        let folder = Folder::new()
            .with("config.json", save(&config(json!({})).replace(',', ",\n")))
            .with("tokenizer.json", save(&TOKENIZER.replace(',', ",\n")))
            .with("chat_template.jinja", save("é\n{{ messages }}\n"));
        card(&folder)
    };
    let clean = saved_as(|text| text.into());
    assert_eq!(saved_as(|text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into()), clean);
    assert_eq!(saved_as(|text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()), clean);
}

#[test]
fn the_tokenizer_fingerprint_follows_content_and_not_formatting() {
    let of = |text: &str| Folder::new().with("tokenizer.json", text).open().unwrap().tokenizer_fingerprint().unwrap();
    let mut reordered: Value = serde_json::from_str(TOKENIZER).unwrap();
    reordered["model"]["vocab"] = json!({"<end>": 5, "a": 0});
    assert_eq!(of(&format!("{reordered:#}").replace("<end>", "\\u003cend>")), of(TOKENIZER));
    assert_ne!(of(&TOKENIZER.replace('5', "6")), of(TOKENIZER));
}

#[test]
fn a_missing_tokenizer_is_named() {
    assert_refused(
        Folder::new().without("tokenizer.json").open().unwrap().card("model", 32000, 2048),
        "has no tokenizer.json",
    );
}

/// The card's tokenizer, from a `tokenizer.json` with these parts added and a config with these settings.
fn tokenizer(parts: &Value, mut settings: Value) -> Value {
    let mut file: Value = serde_json::from_str(TOKENIZER).unwrap();
    file.as_object_mut().unwrap().extend(parts.as_object().unwrap().clone());
    settings["bos_token"] = json!("</s>");
    let folder = Folder::new().with_json("tokenizer.json", file).with_json("tokenizer_config.json", settings);
    serde_json::from_str(&card(&folder).tokenizer).unwrap()
}

#[test]
fn a_text_begins_with_one_bos_if_the_config_or_its_class_says_so() {
    let adding = tokenizer(&json!({}), json!({"add_bos_token": true}))["post_processor"].take();
    assert_eq!(adding["special_tokens"]["</s>"]["ids"], json!([7]));
    let nested = json!({"type": "Sequence", "processors": [{"type": "ByteLevel"}, adding]});
    let (none, null) = (json!({"type": "ByteLevel"}), Value::Null);
    for (written, class, flag, expected) in [
        (&none, "LlamaTokenizerFast", json!(true), &adding),
        (&none, "GemmaTokenizer", json!(null), &adding),
        (&none, "GPT2Tokenizer", json!(null), &none),
        (&none, "Qwen2Tokenizer", json!(true), &none),
        (&nested, "LlamaTokenizer", json!(true), &nested),
        (&nested, "LlamaTokenizer", json!(false), &null),
        (&nested, "PreTrainedTokenizerFast", json!(false), &nested),
    ] {
        let settings = json!({"tokenizer_class": class, "add_bos_token": flag});
        assert_eq!(&tokenizer(&json!({"post_processor": written}), settings)["post_processor"], expected, "{class}");
    }
}

#[test]
fn tokens_that_only_the_config_has_are_added() {
    let listed = json!({"8": {"content": "<think>", "special": false}, "7": {"content": "</s>", "rstrip": true}});
    let settings = json!({"added_tokens_decoder": listed, "additional_special_tokens": ["<end>", "unknown"]});
    let added = tokenizer(&json!({}), settings)["added_tokens"].take();
    let facts: Value =
        added.as_array().unwrap().iter().map(|it| json!([it["id"], it["rstrip"], it["special"]])).collect();
    assert_eq!(facts, json!([[7, true, null], [8, false, false], [5, false, true]]));
}

#[test]
fn add_prefix_space_is_followed_by_each_kind_of_tokenizer() {
    let metaspace = |scheme| json!({"type": "Metaspace", "prepend_scheme": scheme});
    let byte_level = |is_added| json!({"type": "ByteLevel", "add_prefix_space": is_added});
    for (part, is_added, written, expected) in [
        ("pre_tokenizer", true, byte_level(false), byte_level(true)),
        ("pre_tokenizer", true, metaspace("always"), metaspace("always")),
        ("pre_tokenizer", true, metaspace("never"), metaspace("first")),
        ("decoder", false, metaspace("first"), metaspace("never")),
        ("normalizer", false, json!({"normalizers": [{"prepend": "▁"}]}), json!({"normalizers": []})),
    ] {
        assert_eq!(tokenizer(&json!({part: written}), json!({"add_prefix_space": is_added}))[part], expected);
    }
}

#[test]
fn a_tokenizer_that_agrees_with_its_config_is_left_as_it_is() {
    let with = |settings| Folder::new().with_json("tokenizer_config.json", settings);
    let settings = json!({"eos_token": "</s>", "add_bos_token": false, "add_prefix_space": false});
    assert_eq!(card(&with(settings)).tokenizer, TOKENIZER);
    assert_refused(
        with(json!({"split_special_tokens": true})).open().unwrap().card("model", 32000, 2048),
        "split_special_tokens",
    );
}
