//! Finds stop strings in a growing text, looking at each byte once (Knuth, Morris and Pratt).

use std::sync::Arc;

pub(crate) struct StopString {
    text: String,
    /// `borders[i]` is the length of the longest proper prefix of `text[..=i]` that is also its suffix.
    borders: Vec<u16>,
}

impl StopString {
    /// `text` is not empty, and is shorter than 64 KiB.
    pub fn new(text: String) -> Self {
        let mut stop = Self { text, borders: vec![0] };
        for i in 1..stop.text.len() {
            let border = stop.advance(stop.borders[i - 1].into(), stop.text.as_bytes()[i]);
            stop.borders.push(border as u16);
        }
        stop
    }

    /// How many bytes of the stop string match after `byte`, if `matched` did before it.
    fn advance(&self, mut matched: usize, byte: u8) -> usize {
        while self.text.as_bytes().get(matched) != Some(&byte) {
            let Some(last) = matched.checked_sub(1) else { return 0 };
            matched = self.borders[last].into();
        }
        matched + 1
    }
}

pub(crate) struct StopScanner {
    stops: Arc<[StopString]>,
    matched: Vec<usize>,
}

impl StopScanner {
    pub fn new(stops: Arc<[StopString]>) -> Self {
        Self { matched: vec![0; stops.len()], stops }
    }

    /// Reads more text. If `armed`, returns the stop string that ends first (the longest, on a tie) and where in
    /// `fresh` it ends.
    pub fn scan(&mut self, fresh: &str, armed: bool) -> Option<(&str, usize)> {
        for (at, byte) in fresh.bytes().enumerate() {
            let mut found = "";
            for (stop, matched) in self.stops.iter().zip(&mut self.matched) {
                *matched = stop.advance(*matched, byte);
                if *matched == stop.text.len() && *matched > found.len() {
                    found = &stop.text;
                }
            }
            if armed && !found.is_empty() {
                return Some((found, at + 1));
            }
        }
        None
    }

    /// How many of the last bytes may yet turn out to begin a stop string.
    pub fn undecided(&self) -> usize {
        self.matched.iter().copied().max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_string_that_overlaps_itself_is_found_where_a_plain_search_finds_it() {
        let word = |number: u32, len: u32| (0..len).map(|i| ['a', 'b'][(number >> i & 1) as usize]).collect::<String>();
        for stop in (0..32).map(|number| word(number, 5)) {
            for text in (0..1024).map(|number| word(number, 10)) {
                let mut scanner = StopScanner::new([StopString::new(stop.clone())].into());
                let found = scanner.scan(&text, true).map(|(_, end)| end);
                assert_eq!(found, text.find(&stop).map(|start| start + stop.len()), "{stop} in {text}");
            }
        }
    }
}
