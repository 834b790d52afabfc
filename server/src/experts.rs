//! The experts that an answer's tokens were routed to, in the form that SGLang gives them.

use std::collections::BTreeMap;
use std::fmt;

use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;
use baton_request::RoutedExperts;
use serde::{Serialize, Serializer};

/// Base64 needs no padding after a multiple of three bytes, so pieces of this many tokens can be joined.
const TOKENS_AT_ONCE: usize = 3 * 16;

/// The layers that have arrived.
#[derive(Default)]
pub(crate) struct Experts {
    by_layer: BTreeMap<u32, RoutedExperts>,
}

/// Some tokens' experts. It is written as base64 of little-endian int32, `[token][layer][top_k]`. A layer without experts
/// has zeros.
pub(crate) struct ExpertsView<'a> {
    experts: &'a Experts,
    last: &'a RoutedExperts,
    tokens: std::ops::Range<usize>,
}

impl Experts {
    pub fn add(&mut self, layer: RoutedExperts) {
        self.by_layer.insert(layer.layer, layer);
    }

    /// The experts of `tokens`, once all layers have arrived.
    pub fn view(&self, tokens: std::ops::Range<usize>) -> Option<ExpertsView<'_>> {
        let last = self.by_layer.values().next_back().filter(|last| last.is_last)?;
        let is_whole = self.by_layer.values().all(|layer| layer.ids.len() >= tokens.end * last.top_k as usize);
        is_whole.then_some(ExpertsView { experts: self, last, tokens })
    }
}

impl ExpertsView<'_> {
    /// The length of its text.
    pub fn bytes(&self) -> usize {
        self.tokens.len() * (self.last.layers * self.last.top_k) as usize * size_of::<i32>() * 4 / 3
    }
}

impl fmt::Display for ExpertsView<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (layers, top_k) = (self.last.layers as usize, self.last.top_k as usize);
        for first in self.tokens.clone().step_by(TOKENS_AT_ONCE) {
            let tokens = first..self.tokens.end.min(first + TOKENS_AT_ONCE);
            let mut words = vec![[0; 4]; tokens.len() * layers * top_k];
            for RoutedExperts { layer, ids, .. } in self.experts.by_layer.values() {
                let places = words.chunks_exact_mut(top_k).skip(*layer as usize).step_by(layers).flatten();
                places.zip(&ids[first * top_k..]).for_each(|(word, &id)| *word = i32::from(id).to_le_bytes());
            }
            Base64Display::new(words.as_flattened(), &BASE64_STANDARD).fmt(formatter)?;
        }
        Ok(())
    }
}

impl Serialize for ExpertsView<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use base64::Engine;

    use super::*;

    #[test]
    fn layers_are_laid_out_by_token_with_zeros_for_those_that_have_no_experts() {
        let mut experts = Experts::default();
        for layer in [1, 2] {
            assert!(experts.view(1..100).is_none());
            let ids = (0..200).map(|at| 1000 * layer as u16 + at).collect();
            experts.add(RoutedExperts { layer, layers: 3, is_last: layer == 2, top_k: 2, ids });
        }
        assert!(experts.view(1..101).is_none());
        let bytes = BASE64_STANDARD.decode(experts.view(1..100).unwrap().to_string()).unwrap();
        let expected = (1..100).map(|at| 2 * at).flat_map(|at| [0, 0, 1000 + at, 1001 + at, 2000 + at, 2001 + at]);
        assert_eq!(bytes, Vec::from_iter(expected.flat_map(i32::to_le_bytes)));
    }
}
