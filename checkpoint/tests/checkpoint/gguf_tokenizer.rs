//! A GGUF file's vocabulary gives the tokens that its original tokenizer gives.

use std::fs;
use std::path::{Path, PathBuf};

use baton_checkpoint::Checkpoint;
use baton_fixtures::Gguf;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Tokenizer};

fn tokenizer_in(path: &Path) -> Tokenizer {
    let card = Checkpoint::open(path).and_then(|file| file.card("model", 1 << 20, 16));
    Tokenizer::from_bytes(card.unwrap_or_else(|error| panic!("{error}")).tokenizer).unwrap()
}

/// A model with no tensors, and with these keys under `tokenizer.ggml`.
fn tokenizer(model: &str, keys: &[(&str, &str, Value)]) -> Tokenizer {
    let mut file = Gguf { tensors: Vec::new(), ..Gguf::converted(model) };
    for (key, kind, value) in keys {
        file = file.with(&format!("tokenizer.ggml.{key}"), kind, value.clone());
    }
    tokenizer_in(&file.write(TempDir::new().unwrap().path(), "model.gguf"))
}

fn tokens(tokenizer: &Tokenizer, text: &str) -> String {
    let encoding = tokenizer.encode(text, true).unwrap();
    Vec::from_iter(encoding.get_ids().iter().map(|&id| tokenizer.id_to_token(id).unwrap())).join("|")
}

#[test]
fn each_kind_of_bpe_cuts_words_as_its_original_does() {
    const TEXT: &str = "GetURL'LL  1234 a汉字e\u{301}.go;\n/x";
    for (model, kinds, expected) in [
        ("qwen3", "gpt-2 olmo", "GetURL|'|LL| | 1234| a汉字e|\u{301}.|go|;|\n|/|x"),
        ("granite", "refact starcoder", "GetURL|'|LL| | 1234| a汉字e|\u{301}.|go|;|\n|/|x"),
        ("qwen3", "smollm refact starcoder", "GetURL|'|LL|  |1|2|3|4| a汉字e|\u{301}.|go|;|\n|/|x"),
        ("qwen3", "llama-bpe smaug-bpe dbrx glm4", "GetURL|'LL| | |123|4| a汉字e|\u{301}.|go|;\n|/x"),
        ("qwen3", "qwen2 deepseek-r1-qwen", "GetURL|'LL| | |1|2|3|4| a汉字e|\u{301}.|go|;\n|/x"),
        ("qwen3", "qwen35", "GetURL|'LL| | |1|2|3|4| a汉字e\u{301}|.go|;\n|/x"),
        ("qwen3", "tekken", "Get|URL|'LL| | |1|2|3|4| a汉字e\u{301}|.go|;\n/|x"),
        ("qwen3", "gpt-4o", "Get|URL'LL| | |123|4| a汉字e\u{301}|.go|;\n/|x"),
        ("qwen3", "kimi-k2", "Get|URL'LL| | |123|4| a|汉字|e\u{301}|.go|;\n|/x"),
        ("qwen3", "deepseek-v3", "GetURL|'LL|  |123|4| a|汉字|e\u{301}|.go|;\n|/x"),
    ] {
        for kind in kinds.split(' ') {
            let tokenizer = tokenizer(&format!("tiny-{model}"), &[("pre", "STRING", kind.into())]);
            let mut text = PreTokenizedString::from(TEXT);
            tokenizer.get_pre_tokenizer().unwrap().pre_tokenize(&mut text).unwrap();
            let words = text.get_splits(OffsetReferential::Original, OffsetType::Byte).into_iter();
            assert_eq!(
                Vec::from_iter(words.map(|(_, (start, end), _)| &TEXT[start..end])).join("|"),
                expected,
                "{kind}"
            );
        }
    }
}

#[test]
fn bpe_has_the_merges_added_tokens_and_bos_of_its_file() {
    let of = |pre: &str, more: &[(&str, &str, Value)]| {
        let texts =
            json!(["<e>", "<s>", "a", "b", "c", "ab", "bc", "abc", "<think>", "[PAD9]", "Ã", "©", "e", "Ì", "ģ"]);
        let keys = [
            ("pre", "STRING", pre.into()),
            ("tokens", "STRING", texts),
            ("token_type", "INT32", json!([3, 3, 1, 1, 1, 1, 1, 1, 4, 4, 1, 1, 1, 1, 1])),
            ("merges", "STRING", json!(["b c", "a b"])),
        ];
        tokenizer("tiny-qwen3", &[&keys, more].concat())
    };
    let (qwen, llama) = (of("qwen2", &[]), of("llama-bpe", &[]));
    assert_eq!(tokens(&qwen, "abc<think>e\u{301}<e>"), "a|bc|<think>|Ã|©|<e>");
    assert_eq!(tokens(&llama, "abc<think>e\u{301}<e>"), "<s>|abc|<think>|e|Ì|ģ|<e>");
    assert_eq!(tokens(&of("llama-bpe", &[("add_bos_token", "BOOL", false.into())]), "ab"), "ab");
    assert_eq!(qwen.decode(&[1, 2, 8, 9, 0], true).unwrap(), "a<think>");
}

#[test]
fn sentencepiece_joins_the_best_piece_first_and_falls_back_to_bytes() {
    let of = |more: &[(&str, &str, Value)]| {
        let texts = json!(["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a", "   "]);
        let keys = [
            ("model", "STRING", "llama".into()),
            ("tokens", "STRING", texts),
            ("token_type", "INT32", json!([2, 3, 3, 6, 6, 1, 1, 1, 1, 1, 1, 1, 4])),
            ("scores", "FLOAT32", json!([0, 0, 0, 0, 0, -9, -9, -9, -9, -2, -1, -3, 0])),
        ];
        tokenizer("tiny-qwen3", &[&keys, more].concat())
    };
    let llama = of(&[]);
    assert_eq!(tokens(&llama, "abc abé</s>c"), "<s>|▁a|bc|▁|ab|<0xC3>|<0xA9>|</s>|▁|c");
    assert_eq!(llama.decode(llama.encode("abc abé", true).unwrap().get_ids(), true).unwrap(), "abc abé");
    let mistral = of(&[("metaspace.prepend_scheme", "STRING", "first".into())]);
    assert_eq!(tokens(&mistral, "c</s>c"), "<s>|▁|c|</s>|c");
    let gemma = of(&[("add_space_prefix", "BOOL", false.into())]);
    assert_eq!(tokens(&gemma, "c    a▁▁▁"), "<s>|c|▁▁▁|▁a|▁▁▁");
    assert_eq!(gemma.decode(&[12, 11], true).unwrap(), "    a");
}

/// `BATON_TEST_VOCABULARIES` names a folder of files in the form of llama.cpp's `models/ggml-vocab-*`. Each `NAME.gguf`
/// has texts in `NAME.gguf.inp`, and their ids in `NAME.gguf.out`.
#[test]
fn published_vocabularies_give_their_recorded_ids() {
    let Some(folder) = std::env::var_os("BATON_TEST_VOCABULARIES").map(PathBuf::from) else {
        let note = b"SKIPPED published vocabularies: BATON_TEST_VOCABULARIES names no folder of them\n";
        return std::io::Write::write_all(&mut std::io::stderr(), note).unwrap();
    };
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let (files, mut wrong) = (Vec::from_iter(files.filter(|file| file.extension().unwrap() == "gguf")), Vec::new());
    for file in &files {
        let [texts, ids] = ["inp", "out"].map(|end| fs::read_to_string(file.with_added_extension(end)).unwrap());
        let tokenizer = tokenizer_in(file);
        for (text, ids) in texts.split("\n__ggml_vocab_test__\n").zip(ids.lines()) {
            let ids = Vec::from_iter(ids.split_whitespace().map(|id| id.parse::<u32>().unwrap()));
            if tokenizer.encode(text, false).unwrap().get_ids() != ids {
                wrong.push(format!("{}: {text:?}", file.display()));
            }
        }
    }
    assert!(!files.is_empty() && wrong.is_empty(), "{}", wrong.join("\n"));
}
