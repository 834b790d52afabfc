//! The incremental detokenizer: turns tokens' bytes into text as they come.

/// Whatever the tokens' boundaries, the text is `String::from_utf8_lossy` of all their bytes.
pub(crate) struct Detokenizer {
    /// The start of a character, at most three bytes.
    partial: Vec<u8>,
    strip_space: bool,
}

impl Detokenizer {
    /// `strip_space` drops the first byte if it is a space.
    pub fn new(strip_space: bool) -> Self {
        Self { partial: Vec::new(), strip_space }
    }

    /// Appends to `text` the characters that `bytes` completes.
    pub fn push(&mut self, mut bytes: &[u8], text: &mut String) {
        if !bytes.is_empty() && std::mem::take(&mut self.strip_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.partial.extend_from_slice(bytes);
        let (mut unread, mut unfinished) = (self.partial.len(), 0);
        for chunk in self.partial.utf8_chunks() {
            text.push_str(chunk.valid());
            unread -= chunk.valid().len() + chunk.invalid().len();
            match str::from_utf8(chunk.invalid()) {
                Ok(_) => {}
                Err(error) if unread == 0 && error.error_len().is_none() => unfinished = chunk.invalid().len(),
                Err(_) => text.push(char::REPLACEMENT_CHARACTER),
            }
        }
        self.partial.drain(..self.partial.len() - unfinished);
    }

    /// Gives up on a character that will not be completed.
    pub fn finish(&mut self, text: &mut String) {
        if !std::mem::take(&mut self.partial).is_empty() {
            text.push(char::REPLACEMENT_CHARACTER);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_in_any_pieces_read_like_the_lossy_whole() {
        let alphabet = [b'a', 0xf0, 0x9f, 0xa6, 0x80, 0xe0, 0xc3, 0xff];
        for number in 0..alphabet.len().pow(5) {
            let bytes: Vec<u8> = (0..5).map(|place| alphabet[number >> (3 * place) & 7]).collect();
            for piece in 1..=3 {
                let (mut detokenizer, mut text) = (Detokenizer::new(false), String::new());
                bytes.chunks(piece).for_each(|chunk| detokenizer.push(chunk, &mut text));
                detokenizer.finish(&mut text);
                assert_eq!(text, String::from_utf8_lossy(&bytes), "{bytes:x?} in pieces of {piece}");
            }
        }
    }
}
