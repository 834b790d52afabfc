//! From the event ids in a hint to page keys, for one request.

use std::collections::HashSet;

use baton_request::{Namespace, TokenId};

use crate::{EventChain, EventForm, EventId, KeyChain, KeyRoot, PageKey};

/// Both names of each whole page that a request lacks.
///
/// Both come from the request's own namespace and tokens, so a hint can only choose among that request's pages.
pub struct Binding {
    pages: Vec<(PageKey, EventId)>,
}

impl Binding {
    /// Binds the pages of `suffix`. `prefix` is what the cache matched, and `parent` is the key of the last page that
    /// it matched. Nothing is bound unless `prefix` is whole pages that lead from the root to exactly `parent`.
    pub fn new(
        root: &KeyRoot,
        namespace: &Namespace,
        page_tokens: usize,
        form: EventForm,
        prefix: &[TokenId],
        parent: Option<PageKey>,
        suffix: &[TokenId],
    ) -> Self {
        let mut chain = KeyChain::new(root, namespace, page_tokens);
        chain.extend(prefix);
        if !prefix.len().is_multiple_of(page_tokens) || chain.keys().last() != parent.as_ref() {
            return Self { pages: Vec::new() };
        }
        let tokens = [prefix, suffix].concat();
        chain.extend(&tokens);
        let ids = EventChain::new(namespace).ids(form, page_tokens, &tokens);
        Self { pages: chain.keys().iter().copied().zip(ids).skip(prefix.len() / page_tokens).collect() }
    }

    /// The leading run of pages whose ids are hinted. A page beyond a gap is of no use.
    pub fn covered(&self, hinted_ids: &[u64]) -> Vec<PageKey> {
        let hinted: HashSet<u64> = hinted_ids.iter().copied().collect();
        self.pages.iter().take_while(|(_, id)| hinted.contains(&id.unsigned())).map(|(key, _)| *key).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, Value};

    use super::*;
    use crate::event_id::tests::{FORMS, field, namespace, recorded};

    fn root() -> KeyRoot {
        KeyRoot::new([("weights", "w")])
    }

    fn keys(namespace: &Namespace, page_tokens: usize, tokens: &[TokenId]) -> Vec<PageKey> {
        let mut chain = KeyChain::new(&root(), namespace, page_tokens);
        chain.extend(tokens);
        chain.keys().to_vec()
    }

    #[test]
    fn sglangs_binding_cases_cover_the_same_ids_or_decline() {
        let (cases, vectors) = (recorded("bindings"), recorded("vectors"));
        assert_eq!(cases.len(), 4);
        // The cases are all cut from this sequence, and name its pages by SGLang's storage hashes.
        let whole = vectors.iter().find(|vector| vector["name"] == "salt_A_p16").unwrap();
        let theirs: Vec<String> = field(whole, "storage_hashes_hex");
        let ours = keys(&namespace(whole), 16, &field::<Vec<TokenId>>(whole, "tokens"));
        let our_key = |hash: &str| ours[theirs.iter().position(|theirs| theirs == hash).unwrap()];
        for case in &cases {
            let binding = Binding::new(
                &root(),
                &namespace(case),
                field(case, "page_size"),
                field(case, "format"),
                &field::<Vec<TokenId>>(case, "prefix_tokens"),
                Some(our_key(&field::<String>(case, "last_storage_hash"))),
                &field::<Vec<TokenId>>(case, "suffix_tokens"),
            );
            let expected: Map<String, Value> = field(case, "binding");
            let expected: HashSet<_> =
                expected.iter().map(|(hash, id)| (our_key(hash), id.as_u64().unwrap())).collect();
            let bound: HashSet<_> = binding.pages.iter().map(|(key, id)| (*key, id.unsigned())).collect();
            assert_eq!(bound, expected, "{}", case["name"]);
            assert_eq!(binding.covered(&field::<Vec<u64>>(whole, "hint_ids_default_u64")).len(), expected.len());
        }
    }

    #[test]
    fn sglangs_hints_cover_every_whole_page_after_any_matched_prefix() {
        for (case, (form, name)) in recorded("vectors").iter().flat_map(|case| FORMS.map(|form| (case, form))) {
            let (tokens, page_tokens) = (field::<Vec<TokenId>>(case, "tokens"), field(case, "page_size"));
            let mut hint: Vec<u64> = field(case, &format!("hint_ids_{name}_u64"));
            hint.reverse();
            let keys = keys(&namespace(case), page_tokens, &tokens);
            for matched in 0..=keys.len() {
                let ((prefix, suffix), parent) = (tokens.split_at(matched * page_tokens), keys[..matched].last());
                let binding =
                    Binding::new(&root(), &namespace(case), page_tokens, form, prefix, parent.copied(), suffix);
                assert_eq!(binding.covered(&hint), keys[matched..], "{}", case["name"]);
            }
        }
    }

    #[test]
    fn a_gap_ends_the_run_and_another_tenants_hint_or_parent_covers_nothing() {
        let [a, b] = ["a", "b"].map(|salt| Namespace { cache_salt: salt.into(), ..Namespace::default() });
        let (tokens, form) = ([1, 2, 3, 4, 5, 6], EventForm::Dynamo);
        let hint: Vec<u64> = EventChain::new(&a).ids(form, 2, &tokens).map(EventId::unsigned).collect();
        let bind =
            |namespace, at, parent| Binding::new(&root(), namespace, 2, form, &tokens[..at], parent, &tokens[at..]);

        assert_eq!(bind(&a, 0, None).covered(&[hint[0], hint[2]]), keys(&a, 2, &tokens[..2]));
        assert_eq!(bind(&b, 0, None).covered(&hint), []);
        assert_eq!(bind(&a, 2, Some(keys(&b, 2, &tokens)[0])).covered(&hint), []);
        assert_eq!(bind(&a, 2, None).covered(&hint), []);
    }
}
