//! How each kind of byte-level BPE cuts a text into words. A file has only the kind's name, in `tokenizer.ggml.pre`.

use serde_json::{Value, json};

use crate::error::{CheckpointError, Result};

const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
/// What may lead a word.
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const UPPER: &str = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}";
const LOWER: &str = r"\p{Ll}\p{Lm}\p{Lo}\p{M}";

const SUPPORTED: &str = "llama-bpe, smaug-bpe, dbrx, glm4, qwen2, deepseek-r1-qwen, qwen35, tekken, gpt-4o, kimi-k2, \
                         deepseek-v3, smollm, starcoder, refact, gpt-2, olmo, gemma4";

/// What the original `tokenizer.json` of a kind has.
#[derive(Default)]
pub(super) struct Pretokenizer {
    /// Each cuts the words of the one before. With none, GPT-2's pattern applies.
    patterns: Vec<String>,
    /// Whether each digit is cut off first.
    splits_digits: bool,
    /// Whether a word that is in the vocabulary is one token, whatever the merges would make of it.
    pub ignores_merges: bool,
    pub is_nfc: bool,
    /// Whether a text starts with BOS, unless the file says otherwise.
    pub adds_bos: bool,
}

impl Pretokenizer {
    pub fn named(name: &str, architecture: &str) -> Result<Self> {
        let of = |pattern: String| Self { patterns: vec![pattern], ..Self::default() };
        let by_letters = |letters: &str, digits: &str| {
            of(format!(r"{CONTRACTION}|{LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}"))
        };
        let by_case = |but: &str, end: &str| {
            format!("{LEAD}[{UPPER}{but}]*[{LOWER}{but}]+{end}|{LEAD}[{UPPER}{but}]+[{LOWER}{but}]*{end}")
        };
        let whole_words = |words: String, digits: &str, after_marks: &str| Self {
            ignores_merges: true,
            ..of(format!(r"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_marks}]*|{SPACES}"))
        };
        let (digit, digits, contraction) = (r"\p{N}", r"\p{N}{1,3}", format!("{CONTRACTION}?"));
        let gpt4 = by_letters(r"\p{L}", digits);
        Ok(match name {
            "llama-bpe" | "llama3" | "llama-v3" => Self { ignores_merges: true, adds_bos: true, ..gpt4 },
            "smaug-bpe" | "glm4" | "glm5" => Self { ignores_merges: true, ..gpt4 },
            "dbrx" => gpt4,
            "qwen2" | "deepseek-r1-qwen" => Self { is_nfc: true, ..by_letters(r"\p{L}", digit) },
            "qwen35" => Self { is_nfc: true, ..by_letters(r"\p{L}\p{M}", digit) },
            "tekken" | "pixtral" => Self { adds_bos: true, ..whole_words(by_case("", ""), digit, "/") },
            "gpt-4o" => whole_words(by_case("", &contraction), digits, "/"),
            "kimi-k2" => whole_words(format!(r"\p{{Han}}+|{}", by_case(r"&&[^\p{Han}]", &contraction)), digits, ""),
            "deepseek-v3" => {
                let words = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*";
                let cjk = "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+";
                Self { patterns: vec![digits.into(), cjk.into(), format!("{words}|{SPACES}")], ..Self::default() }
            }
            // The converter takes Granite's tokenizer for StarCoder's, but it does not cut off digits.
            "refact" | "starcoder" if architecture.starts_with("granite") => Self::default(),
            "smollm" | "refact" | "starcoder" => Self { splits_digits: true, ..Self::default() },
            "gpt-2" => Self::default(),
            "olmo" => Self { is_nfc: true, ..Self::default() },
            _ => return Err(CheckpointError::unsupported(format!("the GGUF pre-tokenizer {name:?}"), SUPPORTED)),
        })
    }

    /// The `pre_tokenizer` of a `tokenizer.json`.
    pub fn to_json(&self, adds_space: bool) -> Value {
        let split =
            |regex| json!({"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": false});
        let digits = self.splits_digits.then(|| json!({"type": "Digits", "individual_digits": true}));
        let bytes = byte_level(adds_space, self.patterns.is_empty());
        let steps = Vec::from_iter(digits.into_iter().chain(self.patterns.iter().map(split)).chain([bytes]));
        json!({"type": "Sequence", "pretokenizers": steps})
    }
}

pub(super) fn byte_level(adds_space: bool, splits: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": true, "use_regex": splits})
}
