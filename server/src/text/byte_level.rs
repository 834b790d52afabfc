//! Tokenizes for a byte-level tokenizer, which nearly every model has, with the ids that `tokenizers` would give.
//!
//! The library spends most of its time on a backtracking regex and on each word's offsets, which Baton never uses. Here a
//! DFA cuts the words. The library still finds added tokens, normalizes, and merges each word.

use baton_request::TokenId;
use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use regex_automata::{Anchored, Input};
use tokenizers::pre_tokenizers::PreTokenizerWrapper;
use tokenizers::pre_tokenizers::split::SplitPattern;
use tokenizers::{Encoding, Model, OffsetReferential, OffsetType, SplitDelimiterBehavior, Token, Tokenizer};

use super::vocabulary::byte_level_alphabet;

/// How the usual patterns end. It leaves the last of a run of spaces to the next word.
const SPACES: &str = r"|\s+(?!\S)|\s+";
/// What a `ByteLevel` step cuts by, before [`SPACES`].
const GPT2_WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+";

pub(crate) struct ByteLevelEncoder {
    /// Each cuts the words of the one before.
    cutters: Vec<Cutter>,
    /// The character that stands for each byte.
    alphabet: [char; 256],
    /// The special tokens that go before a text, and after it.
    frame: [Vec<TokenId>; 2],
}

enum Cutter {
    EachDigit,
    /// Each match is a word, and so is what lies between two. A second pattern stands for [`SPACES`].
    Pattern(Regex),
}

impl ByteLevelEncoder {
    /// `None` if the tokenizer is of another kind, or has a step that a DFA cannot follow.
    pub fn new(tokenizer: &Tokenizer) -> Option<Self> {
        let steps = match tokenizer.get_pre_tokenizer()? {
            PreTokenizerWrapper::Sequence(steps) => steps.as_ref(),
            step => std::slice::from_ref(step),
        };
        let (PreTokenizerWrapper::ByteLevel(last), steps) = steps.split_last()? else { return None };
        let mut cutters = steps.iter().map(Cutter::of_step).collect::<Option<Vec<_>>>()?;
        if last.use_regex {
            cutters.push(Cutter::of_pattern(&[GPT2_WORDS, SPACES].concat())?);
        }
        let mut alphabet = ['\0'; 256];
        byte_level_alphabet().into_iter().for_each(|(character, byte)| alphabet[usize::from(byte)] = character);

        let text = Encoding::from_tokens(vec![Token::new(TokenId::MAX, String::new(), (0, 0))], 0);
        let framed = tokenizer.post_process(text, None, true).ok()?;
        let frame = Vec::from_iter(framed.get_ids().split(|&id| id == TokenId::MAX).map(<[_]>::to_vec));
        (!last.add_prefix_space).then_some(Self { cutters, alphabet, frame: frame.try_into().ok()? })
    }

    /// `tokenizer` is the one that it was made for.
    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        text: &str,
        add_special_tokens: bool,
    ) -> tokenizers::Result<Vec<TokenId>> {
        let [before, after] = self.frame.each_ref().map(|ids| if add_special_tokens { &ids[..] } else { &[] });
        let (mut ids, mut spelled) = (before.to_vec(), String::new());
        let pieces = tokenizer.get_added_vocabulary().extract_and_normalize(tokenizer.get_normalizer(), text);
        for (piece, _, added) in pieces.get_splits(OffsetReferential::Normalized, OffsetType::None) {
            if let Some(tokens) = added {
                ids.extend(tokens.iter().map(|token| token.id));
                continue;
            }
            for word in self.cutters.iter().fold(vec![piece], |words, cutter| cutter.cut(&words)) {
                spelled.clear();
                spelled.extend(word.bytes().map(|byte| self.alphabet[usize::from(byte)]));
                ids.extend(tokenizer.get_model().tokenize(&spelled)?.iter().map(|token| token.id));
            }
        }
        ids.extend(after);
        Ok(ids)
    }
}

impl Cutter {
    fn of_step(step: &PreTokenizerWrapper) -> Option<Self> {
        match step {
            PreTokenizerWrapper::Digits(digits) if digits.individual_digits => Some(Self::EachDigit),
            PreTokenizerWrapper::Split(split)
                if split.behavior == SplitDelimiterBehavior::Isolated && !split.invert =>
            {
                let SplitPattern::Regex(pattern) = &split.pattern else { return None };
                Self::of_pattern(pattern)
            }
            _ => None,
        }
    }

    fn of_pattern(pattern: &str) -> Option<Self> {
        let patterns = pattern.strip_suffix(SPACES).map_or(vec![pattern], |words| vec![words, r"\s+"]);
        // A possessive quantifier would be read as two, and a flag with no group would not reach the second pattern.
        let is_possessive =
            |bytes: &[u8]| matches!(bytes, [_, b'?' | b'*' | b'+', b'+'] | [b'0'..=b'9' | b',', b'}', b'+']);
        let has_plain_groups =
            patterns[0].split("(?").skip(1).all(|rest| rest.starts_with(':') || rest.starts_with("i:"));
        let advances = syntax::parse(patterns[0]).ok()?.properties().minimum_len() > Some(0);
        let is_plain = advances && has_plain_groups && !patterns[0].as_bytes().windows(3).any(is_possessive);
        Regex::new_many(&patterns).ok().filter(|_| is_plain).map(Self::Pattern)
    }

    fn cut<'a>(&self, texts: &[&'a str]) -> Vec<&'a str> {
        let mut words = Vec::new();
        for text in texts {
            let mut at = 0;
            while at < text.len() {
                let (start, end) = self.find(text, at).unwrap_or((text.len(), text.len()));
                words.extend([&text[at..start], &text[start..end]].into_iter().filter(|word| !word.is_empty()));
                at = end;
            }
        }
        words
    }

    /// The start and the end of the first match from `at` on.
    fn find(&self, text: &str, at: usize) -> Option<(usize, usize)> {
        let Self::Pattern(regex) = self else {
            let (offset, digit) = text[at..].char_indices().find(|(_, character)| character.is_numeric())?;
            return Some((at + offset, at + offset + digit.len_utf8()));
        };
        // Most words start where the last one ended, and then need no search for their start.
        let rest = Input::new(text).range(at..);
        let (start, end, pattern) = match regex.search_half(&rest.clone().anchored(Anchored::Yes)) {
            Some(found) => (at, found.offset(), found.pattern()),
            None => regex.search(&rest).map(|found| (found.start(), found.end(), found.pattern()))?,
        };
        let last = text.floor_char_boundary(end - 1);
        Some((start, if pattern.as_usize() == 1 && end < text.len() && last > start { last } else { end }))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    const BY_CASE: &str = r"\p{Han}+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'ll)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{M}]+[\p{Ll}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    const WITH_GAPS: &str =
        r"[!-/][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    const PIECES: [&str; 26] = [
        " ", " ", "  ", "\n", "\r\n", "\t", "\u{a0}", "\u{3000}", "a", "ll", "S", "s", "'", "e\u{301}", "ſ", "7",
        "123", "½", "!", "/", "世界", "😀", "\0", "<s>", "<mask>", "word",
    ];

    fn split(pattern: &str) -> Value {
        json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
    }

    fn bytes(use_regex: bool, add_prefix_space: bool) -> Value {
        json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true, "use_regex": use_regex})
    }

    /// Any two bytes of the pieces merge, so a cut in the wrong place shows in the ids.
    fn tokenizer(steps: Vec<Value>, normalizer: Value) -> Tokenizer {
        let mut alphabet = Vec::from_iter(byte_level_alphabet());
        alphabet.sort_unstable();
        let used = alphabet.iter().filter(|(_, byte)| PIECES.concat().as_bytes().contains(byte)).map(|it| it.0);
        let used = Vec::from_iter(used);
        let merges = Vec::from_iter(used.iter().flat_map(|&left| used.iter().map(move |&right| [left, right])));
        let texts = alphabet.iter().map(|it| it.0.to_string()).chain(merges.iter().map(String::from_iter));
        let vocab: serde_json::Map<_, _> = texts.zip((0..).map(|id: u32| json!(id))).collect();
        let (first, count) = ("<s>", vocab.len());
        let added = |id: usize, content: &str, strips: bool| {
            json!({"id": id, "content": content, "single_word": false, "lstrip": strips, "rstrip": strips,
                   "normalized": strips, "special": !strips})
        };
        let (special, text) =
            (json!({"SpecialToken": {"id": first, "type_id": 0}}), json!({"Sequence": {"id": "A", "type_id": 0}}));
        let file = json!({
            "added_tokens": [added(count, first, false), added(count + 1, "<mask>", true)],
            "normalizer": normalizer,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "post_processor": {
                "type": "TemplateProcessing", "single": [special, special, text, special], "pair": [text],
                "special_tokens": {first: {"id": first, "ids": [count], "tokens": [first]}},
            },
            "model": {"type": "BPE", "vocab": vocab, "merges": merges},
        });
        Tokenizer::from_bytes(file.to_string()).unwrap()
    }

    #[test]
    fn every_usual_way_of_cutting_words_gives_the_ids_of_the_library() {
        let (plain, nfc) = (bytes(false, false), json!({"type": "NFC"}));
        let tokenizers = [
            tokenizer(vec![bytes(true, false)], nfc.clone()),
            tokenizer(vec![json!({"type": "Digits", "individual_digits": true}), bytes(true, false)], Value::Null),
            tokenizer(vec![split(LLAMA3), plain.clone()], nfc),
            tokenizer(vec![split(BY_CASE), plain.clone()], Value::Null),
            tokenizer(vec![split(r"\p{N}{1,3}"), split("[一-龥]+"), split(WITH_GAPS), plain], Value::Null),
        ];
        let mut state = 1_u64;
        for tokenizer in tokenizers {
            let encoder = ByteLevelEncoder::new(&tokenizer).unwrap();
            for round in 0..2000 {
                let piece = |_| {
                    state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                    PIECES[(state >> 33) as usize % PIECES.len()]
                };
                let (text, is_framed): (String, _) = ((0..round % 19).map(piece).collect(), round % 2 == 0);
                let expected = tokenizer.encode_fast(&*text, is_framed).unwrap();
                assert_eq!(encoder.encode(&tokenizer, &text, is_framed).unwrap(), expected.get_ids(), "{text:?}");
            }
        }
    }

    #[test]
    fn steps_that_it_would_follow_wrongly_are_left_to_the_library() {
        let patterns = [r"\p{L}++", r"\p{N}{1,3}+", r"a(?=b)", r"a*", r"(?i)a|\s+(?!\S)|\s+", r"\s+(?!\S)|a"];
        let others = [vec![bytes(true, true)], vec![bytes(true, false), split("a")]];
        for steps in patterns.map(|pattern| vec![split(pattern), bytes(false, false)]).into_iter().chain(others) {
            assert!(ByteLevelEncoder::new(&tokenizer(steps.clone(), Value::Null)).is_none(), "{steps:?}");
        }
    }
}
