//! The n-gram drafter, also called prompt lookup: it guesses that text which has begun to repeat will go on repeating.
//!
//! It searches one request's prediction, prompt and answer, and nothing else. It scores its guess at every token, drafted or
//! not, so it learns how far to trust itself at no cost.

use std::cmp::Reverse;

use baton_request::TokenId;

use super::acceptance::Acceptance;

/// Ends the prediction.
const END: TokenId = TokenId::MAX;
const NOWHERE: u32 = u32::MAX;
/// The bounds of the number of hash chains.
const CHAINS: (usize, usize) = (1 << 10, 1 << 14);
/// A search looks at this many earlier tokens, and compares this many before each.
const MAX_PROBES: usize = 64;
const MAX_COMPARED: usize = 32;
/// While a match is shorter than this, each token looks for a longer one.
const TRUSTED_MATCH: usize = 8;
/// After a gap, such as a time of high load, only so many of the latest tokens are scored.
const MAX_SCORED: usize = 32;
/// The acceptance that is expected after a match of 1, 2, 3, 4 to 7, 8 to 15, and more tokens.
const PRIORS: [f32; 6] = [0.12, 0.3, 0.45, 0.65, 0.8, 0.9];

fn length_class(matched: usize) -> usize {
    if matched < 4 { matched - 1 } else { (matched.ilog2() as usize + 1).min(PRIORS.len() - 1) }
}

pub(super) struct NgramDrafter {
    /// The prediction, [`END`], and then the sequence as far as it has been followed.
    text: Vec<TokenId>,
    /// Where the sequence starts in `text`.
    start: usize,
    /// For each token of `text`, the place of the one before it in its hash chain.
    earlier: Vec<u32>,
    /// The last place in each hash chain.
    latest: Vec<u32>,
    /// The place of the token that it expects next, and how many tokens before that match the end of the text.
    cursor: usize,
    matched: usize,
    acceptance: [Acceptance; PRIORS.len()],
}

impl NgramDrafter {
    pub fn new(prediction: &[TokenId]) -> Self {
        Self {
            text: [prediction, &[END]].concat(),
            start: prediction.len() + 1,
            earlier: Vec::new(),
            latest: Vec::new(),
            cursor: 0,
            // An answer is expected to start as its prediction does.
            matched: if prediction.is_empty() { 0 } else { TRUSTED_MATCH },
            acceptance: PRIORS.map(Acceptance::expecting),
        }
    }

    /// Catches up with a sequence, which only grows.
    pub fn follow(&mut self, tokens: &[TokenId], prompt_len: usize) {
        if self.latest.is_empty() {
            self.latest = vec![NOWHERE; (self.start + tokens.len()).next_power_of_two().clamp(CHAINS.0, CHAINS.1)];
        }
        let known = self.text.len() - self.start;
        let first_scored = known.max(prompt_len).max(tokens.len().saturating_sub(MAX_SCORED));
        if first_scored > known {
            if first_scored > prompt_len {
                self.matched = 0;
            }
            self.extend(&tokens[known..first_scored]);
        }
        for &token in &tokens[first_scored..] {
            let is_hit = self.matched > 0 && self.text[self.cursor] == token;
            if self.matched > 0 {
                self.acceptance[length_class(self.matched)].record(is_hit);
            }
            (self.cursor, self.matched) = if is_hit { (self.cursor + 1, self.matched + 1) } else { (self.cursor, 0) };
            self.extend(&[token]);
        }
    }

    /// Its guesses at the next tokens. Each comes with the chance that it is right if those before it are.
    pub fn guesses(&self) -> impl Iterator<Item = (TokenId, f32)> {
        // Where the match runs into its own guesses, the text has a period.
        let repeated = if self.matched > 0 { &self.text[self.cursor..] } else { &[] };
        let tokens = repeated.iter().copied().cycle().take_while(|&token| token != END);
        tokens.zip(self.matched..).map(|(token, matched)| (token, self.acceptance[length_class(matched)].rate()))
    }

    fn extend(&mut self, tokens: &[TokenId]) {
        self.text.extend(tokens);
        for place in self.earlier.len()..self.text.len() {
            let chain = self.text[place] as usize & (self.latest.len() - 1);
            self.earlier.push(std::mem::replace(&mut self.latest[chain], place as u32));
        }
        if self.text[self.cursor] == END {
            self.matched = 0;
        }
        if self.matched < TRUSTED_MATCH {
            self.search();
        }
    }

    /// Moves to the longest match. After an edit, a copy is likeliest to go on near where it broke off.
    fn search(&mut self) {
        let chain = std::iter::successors(self.earlier.last(), |&&place| self.earlier.get(place as usize));
        let cursors = chain.take_while(|&&place| place != NOWHERE).take(MAX_PROBES).map(|&place| place as usize + 1);
        let matched = |cursor: usize| {
            let pairs = self.text[..cursor].iter().rev().zip(self.text.iter().rev());
            pairs.take(MAX_COMPARED).take_while(|(earlier, later)| earlier == later).count()
        };
        let matches = cursors.filter(|&cursor| self.text[cursor] != END).map(|cursor| (cursor, matched(cursor)));
        let best = matches.max_by_key(|&(cursor, matched)| (matched, Reverse(cursor.abs_diff(self.cursor))));
        if let Some(best) = best.filter(|&(_, matched)| matched > self.matched) {
            (self.cursor, self.matched) = best;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guess(prediction: &str, prompt: &str, answer: &str) -> String {
        let tokens = |text: &str| Vec::from_iter(text.bytes().map(TokenId::from));
        let mut drafter = NgramDrafter::new(&tokens(prediction));
        drafter.follow(&tokens(&format!("{prompt}{answer}")), prompt.len());
        drafter.guesses().take(6).map(|(token, _)| char::from(token as u8)).collect()
    }

    #[test]
    fn it_goes_on_from_the_longest_match() {
        assert_eq!(guess("", "a bright day, a brown dog, a broad way: ", "brow"), "n dog,");
        assert_eq!(guess("", "abc", "d"), "");
        assert_eq!(guess("", "xy", "ababab"), "ababab");
    }

    #[test]
    fn it_starts_with_the_prediction_finds_it_again_after_an_edit_and_stops_at_its_end() {
        let prediction = "one two six ten";
        assert_eq!(guess(prediction, "count: ", "o"), "ne two");
        assert_eq!(guess(prediction, "count: ", "one 3 s"), "ix ten");
        assert_eq!(guess(prediction, "count: ", "one two six t"), "en");
        assert_eq!(guess("xyz", "a", "xyz"), "");
    }

    #[test]
    fn it_learns_whether_its_guesses_hold() {
        let chance = |answer: &dyn Fn(u32) -> TokenId| {
            let (mut drafter, mut tokens) = (NgramDrafter::new(&[]), Vec::from_iter(0..300));
            for at in 0..100 {
                tokens.push(answer(at));
                drafter.follow(&tokens, 300);
            }
            drafter.guesses().next().unwrap().1
        };
        assert!(chance(&|at| at) > 0.95 && chance(&|at| 2 * at) < 0.02);
    }
}
