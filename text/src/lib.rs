//! Decodes the text that users give Baton: model files, templates, tenants, secrets, prompts and traces.
//!
//! Text is UTF-8, or UTF-16 with a byte order mark, as Windows PowerShell writes. A mark is never part of the text.

use encoding_rs::{Encoding, UTF_8};

/// The text in `bytes`, or `None` if they are malformed. Line ends are left as they are.
pub fn decode(bytes: &[u8]) -> Option<String> {
    let (text, is_malformed) = decode_with_replacement(bytes);
    (!is_malformed).then_some(text)
}

/// The text in `bytes`, with U+FFFD in place of malformed bytes.
pub fn decode_lossy(bytes: &[u8]) -> String {
    decode_with_replacement(bytes).0
}

fn decode_with_replacement(bytes: &[u8]) -> (String, bool) {
    let (text, _, is_malformed) = UTF_8.decode(bytes);
    (trim_marks(&text).to_owned(), is_malformed)
}

/// The lines of a file that holds one record on each.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().map(trim_marks)
}

/// Decoding removes one mark. A file that was converted twice has a second, and joined files have one on a later line.
fn trim_marks(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}

/// `bytes` after any UTF-8 byte order mark, with no copy. It is for request bodies, which must be UTF-8.
pub fn skip_utf8_bom(bytes: &[u8]) -> &[u8] {
    match Encoding::for_bom(bytes) {
        Some((encoding, length)) if encoding == UTF_8 => &bytes[length..],
        _ => bytes,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_reads_the_same_in_each_encoding() {
        let (text, marked) = ("é\r\n🦀\u{feff}", "\u{feff}é\r\n🦀\u{feff}");
        let utf16 = |unit: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(unit).collect();
        let marked_twice: Vec<u8> = format!("\u{feff}{marked}").into();
        for bytes in [text.into(), marked.into(), marked_twice, utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            assert_eq!(decode(&bytes).as_deref(), Some(text), "{bytes:x?}");
        }
    }

    #[test]
    fn malformed_text_is_refused_or_replaced() {
        for bytes in [&b"a\xe9"[..], b"\xff\xfea\0b", b"\xff\xfea\0\0\xd8"] {
            assert_eq!((decode(bytes), decode_lossy(bytes)), (None, "a\u{fffd}".into()), "{bytes:x?}");
        }
    }
}
