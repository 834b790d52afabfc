//! Page keys: a BLAKE3 chain over tokens, rooted in the model and the namespace.

use baton_request::{Namespace, TokenId};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// A digest of everything but the tokens and the namespace that decides a page's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KeyRoot([u8; 32]);

impl KeyRoot {
    /// Hashes named facts: the weights' fingerprint, the numerics and the KV format. None of them may mention a rank.
    pub fn new<'a>(facts: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("baton page key root v1");
        for (name, value) in facts {
            frame(&mut hasher, name);
            frame(&mut hasher, value);
        }
        Self(hasher.finalize().into())
    }

    /// The root of the same weights with an adapter. The name is in it so that a page has only one id in KV events.
    pub fn with_adapter(&self, name: &str, digest: &str) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("baton adapter key root v1");
        hasher.update(&self.0);
        frame(&mut hasher, name);
        frame(&mut hasher, digest);
        Self(hasher.finalize().into())
    }
}

/// Framing by length keeps ("a", "bc") apart from ("ab", "c").
fn frame(hasher: &mut blake3::Hasher, text: &str) {
    hasher.update(&(text.len() as u64).to_le_bytes()).update(text.as_bytes());
}

/// The identity of a page's contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PageKey([u8; 32]);

impl PageKey {
    /// The key that a store names an object by.
    pub fn from_bytes(digest: [u8; 32]) -> Self {
        Self(digest)
    }

    /// The digest, which reveals neither the tokens nor the namespace.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// What the page's trailers hold of its key.
    pub fn tag(&self) -> Tag {
        Tag(std::array::from_fn(|at| self.0[at]))
    }

    /// The key of the page that follows this one with `tokens`.
    pub fn child(&self, tokens: &[TokenId]) -> Self {
        let bytes: SmallVec<[[u8; 4]; 64]> = tokens.iter().map(|token| token.to_le_bytes()).collect();
        Self(blake3::keyed_hash(&self.0, bytes.as_flattened()).into())
    }
}

/// The first 128 bits of a [`PageKey`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tag(pub [u8; 16]);

/// The keys of a growing sequence's whole pages.
#[derive(Clone, Debug)]
pub struct KeyChain {
    origin: PageKey,
    page_tokens: usize,
    keys: Vec<PageKey>,
}

impl KeyChain {
    /// A chain with no pages yet. `root` must cover the namespace's adapter.
    pub fn new(root: &KeyRoot, namespace: &Namespace, page_tokens: usize) -> Self {
        let mut hasher = blake3::Hasher::new_keyed(&root.0);
        frame(&mut hasher, &namespace.cache_salt);
        frame(&mut hasher, &namespace.extra_key);
        Self { origin: PageKey(hasher.finalize().into()), page_tokens, keys: Vec::new() }
    }

    /// Adds the whole pages of `tokens` that have no key yet. `tokens` is the sequence from its start.
    #[inline]
    pub fn extend(&mut self, tokens: &[TokenId]) {
        while let Some(page) = tokens[self.keys.len() * self.page_tokens..].get(..self.page_tokens) {
            self.keys.push(self.parent_of(self.keys.len()).child(page));
        }
    }

    /// Forgets the pages that are not whole within the first `tokens` tokens.
    pub fn truncate(&mut self, tokens: usize) {
        self.keys.truncate(tokens / self.page_tokens);
    }

    /// One key for each whole page.
    pub fn keys(&self) -> &[PageKey] {
        &self.keys
    }

    /// The tag of page `page` when the sequence's KV covers exactly `tokens`. A partly filled last page is named by its
    /// parent and the tokens that it has, so it cannot pass for the same page at another length.
    pub fn tag(&self, page: usize, tokens: &[TokenId]) -> Tag {
        if (page + 1) * self.page_tokens <= tokens.len() {
            self.keys[page].tag()
        } else {
            self.parent_of(page).child(&tokens[page * self.page_tokens..]).tag()
        }
    }

    fn parent_of(&self, page: usize) -> &PageKey {
        page.checked_sub(1).map_or(&self.origin, |parent| &self.keys[parent])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chain(weights: &str, cache_salt: &str, extra_key: &str, tokens: &[TokenId]) -> KeyChain {
        let namespace =
            Namespace { cache_salt: cache_salt.into(), extra_key: extra_key.into(), ..Namespace::default() };
        let mut chain = KeyChain::new(&KeyRoot::new([("weights", weights)]), &namespace, 2);
        chain.extend(tokens);
        chain
    }

    #[test]
    fn weights_namespace_and_every_earlier_token_change_a_key() {
        let keys = [
            chain("w", "", "", &[1, 2, 3, 4]),
            chain("x", "", "", &[1, 2, 3, 4]),
            chain("w", "a", "", &[1, 2, 3, 4]),
            chain("w", "", "a", &[1, 2, 3, 4]),
            chain("w", "a", "bc", &[1, 2, 3, 4]),
            chain("w", "ab", "c", &[1, 2, 3, 4]),
            chain("w", "", "", &[9, 2, 3, 4]),
        ]
        .map(|chain| chain.keys()[1]);
        assert_eq!(keys.iter().collect::<std::collections::HashSet<_>>().len(), keys.len());
    }

    #[test]
    fn a_chain_grown_token_by_token_equals_one_made_at_once() {
        let tokens = [5, 6, 7, 8, 9];
        let mut grown = chain("w", "", "", &[]);
        (1..=tokens.len()).for_each(|len| grown.extend(&tokens[..len]));
        assert_eq!(grown.keys(), chain("w", "", "", &tokens).keys());
        assert_eq!(grown.keys().len(), 2);
    }

    #[test]
    fn a_partly_filled_page_has_a_tag_of_its_own() {
        let tokens = [1, 2, 3, 0];
        let chain = chain("w", "", "", &tokens);
        assert_eq!(chain.tag(1, &tokens), chain.keys()[1].tag());
        assert_ne!(chain.tag(1, &tokens[..3]), chain.keys()[1].tag());
    }
}
