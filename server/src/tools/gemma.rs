//! Reads arguments in Gemma 4's notation: `{city:<|"|>Paris<|"|>,days:[1,2]}`.

use super::arguments::{ArgumentReader, Progress, as_json, push_escaped, push_quoted};
use super::format::GEMMA_QUOTE as QUOTE;

#[derive(Default)]
pub(super) struct GemmaReader {
    depth: usize,
    is_quoted: bool,
    /// A key, number or constant whose end has not come yet.
    word: String,
}

impl GemmaReader {
    fn end_word(&mut self, is_key: bool, json: &mut String) {
        let word = self.word.trim();
        match as_json(word).filter(|value| !is_key || value.starts_with('"')) {
            Some(value) => *json += value,
            None if word.is_empty() => {}
            None => push_quoted(json, word),
        }
        self.word.clear();
    }
}

impl ArgumentReader for GemmaReader {
    fn read(&mut self, text: &str, has_ended: bool, json: &mut String) -> Progress {
        let mut rest = text;
        while let Some(character) =
            rest.chars().next().filter(|_| has_ended || rest == QUOTE || !QUOTE.starts_with(rest))
        {
            if let Some(after) = rest.strip_prefix(QUOTE) {
                self.end_word(false, json);
                json.push('"');
                (self.is_quoted, rest) = (!self.is_quoted, after);
                continue;
            }
            let (own, after) = rest.split_at(character.len_utf8());
            rest = after;
            match character {
                _ if self.is_quoted => push_escaped(json, own),
                ':' | ',' => {
                    self.end_word(character == ':', json);
                    json.extend([character, ' ']);
                }
                '{' | '[' | '}' | ']' => {
                    self.end_word(false, json);
                    json.push(character);
                    self.depth = if matches!(character, '{' | '[') { self.depth + 1 } else { self.depth - 1 };
                    if self.depth == 0 {
                        return Progress { length: text.len() - rest.len(), is_complete: true };
                    }
                }
                _ => self.word.push(character),
            }
        }
        if has_ended {
            *json += &std::mem::take(&mut self.word);
        }
        Progress { length: text.len() - rest.len(), is_complete: false }
    }
}
