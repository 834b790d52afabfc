//! The bytes that each token stands for.
//!
//! The `tokenizers` crate decodes only whole sequences, and only to text. The decoders of language models treat each
//! token alone, apart from the text's first space, so a table does the same job in constant time and keeps raw bytes.

use std::borrow::Cow;
use std::collections::HashMap;

use baton_request::TokenId;
use serde_json::Value;
use tokenizers::Tokenizer;

/// Tokens that are part of an answer's form in any model, even if they are special.
const MARKERS: [&str; 5] = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]"];

pub(crate) struct Vocabulary {
    /// Token `id` is `bytes[starts[id]..starts[id + 1]]`.
    bytes: Vec<u8>,
    starts: Vec<u32>,
    special: Vec<bool>,
    /// The other special tokens that are part of an answer's form in this model.
    markers: Vec<TokenId>,
    /// Whether encoding puts a space before a text, which decoding must take off again.
    pub strips_first_space: bool,
    /// The most bytes in one token.
    pub longest: usize,
}

impl Vocabulary {
    pub fn new(tokenizer: &Tokenizer, size: u32) -> Result<Self, String> {
        let mut token_decoder = TokenDecoder::default();
        token_decoder.add(&serde_json::to_value(tokenizer.get_decoder()).map_err(|error| error.to_string())?)?;
        let added = tokenizer.get_added_tokens_decoder();
        let (mut bytes, mut starts, mut special) = (Vec::new(), vec![0], Vec::new());
        for id in 0..size {
            match added.get(&id) {
                Some(token) => bytes.extend(token_decoder.replace(token.content.clone()).as_bytes()),
                None => {
                    bytes.extend(tokenizer.id_to_token(id).map(|piece| token_decoder.decode(piece)).unwrap_or_default())
                }
            }
            starts.push(bytes.len() as u32);
            special.push(added.get(&id).is_some_and(|token| token.special));
        }
        let longest = starts.windows(2).map(|pair| (pair[1] - pair[0]) as usize).max().unwrap_or(0);
        Ok(Self {
            bytes,
            starts,
            special,
            markers: Vec::new(),
            strips_first_space: token_decoder.strips_first_space,
            longest,
        })
    }

    /// Makes markers of the special tokens that are part of any of `texts`, but for `eos_ids`.
    pub fn add_markers(&mut self, texts: &[&str], eos_ids: &[TokenId]) {
        let is_part = |token: &str| !token.trim().is_empty() && texts.iter().any(|text| text.contains(token));
        let special = (0..self.special.len() as TokenId).filter(|id| self.is_special(*id) && !eos_ids.contains(id));
        self.markers = special.filter(|&id| is_part(&self.text(id))).collect();
    }

    /// A token's bytes. They are empty for an id that only pads the model's vocabulary.
    pub fn bytes(&self, id: TokenId) -> &[u8] {
        match self.starts.get(id as usize..id as usize + 2) {
            Some(&[start, end]) => &self.bytes[start as usize..end as usize],
            _ => &[],
        }
    }

    /// A token's text, with U+FFFD for any partial character.
    pub fn text(&self, id: TokenId) -> Cow<'_, str> {
        String::from_utf8_lossy(self.bytes(id))
    }

    /// Whether a token marks reasoning or a tool call.
    pub fn is_marker(&self, id: TokenId) -> bool {
        self.markers.contains(&id) || MARKERS.iter().any(|marker| marker.as_bytes() == self.bytes(id))
    }

    pub fn is_special(&self, id: TokenId) -> bool {
        self.special.get(id as usize) == Some(&true)
    }
}

/// What the `decoder` of a `tokenizer.json` does to a token.
#[derive(Default)]
struct TokenDecoder {
    replacements: Vec<(String, String)>,
    byte_level: Option<HashMap<char, u8>>,
    byte_fallback: bool,
    strips_first_space: bool,
}

impl TokenDecoder {
    fn add(&mut self, decoder: &Value) -> Result<(), String> {
        let unsupported = || format!("its decoder is not supported: {decoder}");
        let text = |value: &Value| value.as_str().map(str::to_owned).ok_or_else(unsupported);
        match decoder["type"].as_str().unwrap_or_default() {
            "Sequence" => decoder["decoders"].as_array().into_iter().flatten().try_for_each(|step| self.add(step))?,
            "ByteLevel" => self.byte_level = Some(byte_level_alphabet()),
            "ByteFallback" => self.byte_fallback = true,
            "Fuse" => {}
            "Replace" => self.replacements.push((text(&decoder["pattern"]["String"])?, text(&decoder["content"])?)),
            "Metaspace" => {
                self.replacements.push((text(&decoder["replacement"])?, " ".to_owned()));
                self.strips_first_space = decoder["prepend_scheme"] != "never";
            }
            "Strip" if decoder["content"] == " " && decoder["start"] == 1 && decoder["stop"] == 0 => {
                self.strips_first_space = true;
            }
            _ => return Err(unsupported()),
        }
        Ok(())
    }

    fn replace(&self, piece: String) -> String {
        self.replacements.iter().fold(piece, |piece, (from, to)| piece.replace(from, to))
    }

    fn decode(&self, piece: String) -> Vec<u8> {
        if self.byte_fallback
            && let Some(hex) = piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'))
            && let (2, Ok(byte)) = (hex.len(), u8::from_str_radix(hex, 16))
        {
            return vec![byte];
        }
        let piece = self.replace(piece);
        let mapped = self.byte_level.as_ref().and_then(|map| piece.chars().map(|c| map.get(&c).copied()).collect());
        mapped.unwrap_or_else(|| piece.into_bytes())
    }
}

/// Byte-level BPE writes a visible Latin-1 byte as itself, and the others, in order, as characters from U+0100 on.
pub(super) fn byte_level_alphabet() -> HashMap<char, u8> {
    let (visible, others): (Vec<u8>, Vec<u8>) =
        (0..=u8::MAX).partition(|byte| matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff));
    visible.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others)).collect()
}
