//! Event ids: the 64-bit names by which routers know pages. The recipes are SGLang's.
//!
//! An event id says nothing of the model, and in the default form nothing of the `extra_key`, so it never finds a page.
//! Only a [`Binding`](crate::Binding) leads from one to a [`PageKey`](crate::PageKey).

use baton_request::{Namespace, TokenId};
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

type Digest = [u8; 32];

/// A page's name in KV events and hints.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct EventId(u64);

impl EventId {
    /// The id as KV events carry it.
    pub fn signed(self) -> i64 {
        self.0.cast_signed()
    }

    /// The id as hints carry it.
    pub fn unsigned(self) -> u64 {
        self.0
    }

    fn of(digest: &Digest) -> Self {
        Self(u64::from_be_bytes(std::array::from_fn(|at| digest[at])))
    }
}

/// The two recipes for an [`EventId`]. They agree outside any namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EventForm {
    /// Covers the salt and the tokens.
    #[default]
    Default,
    /// Covers the `extra_key` too.
    Dynamo,
}

/// A place in a sequence: its start, or the end of one of its pages.
#[derive(Clone, Copy)]
pub struct EventChain {
    /// What the next page's hash begins with.
    link: Option<Digest>,
    /// What turns a default id into a dynamo one.
    namespace: Option<Digest>,
    /// An adapter's pages have the dynamo id in either form, so that they are not taken for the base model's.
    has_adapter: bool,
    id: Option<EventId>,
}

impl EventChain {
    /// The start of any sequence in `namespace`.
    pub fn new(namespace: &Namespace) -> Self {
        let Namespace { cache_salt, extra_key, adapter } = namespace;
        let link = (!cache_salt.is_empty()).then(|| sha256(&[b"sglang-cache-salt-v1\0", cache_salt.as_bytes()]));
        let has_adapter = !adapter.is_empty();
        let adapter = if has_adapter { frame(adapter) } else { Vec::new() };
        let namespace = (*namespace != Namespace::default())
            .then(|| sha256(&[b"sglang-kv-event-namespace-v1", &frame(extra_key), &frame(cache_salt), &adapter]));
        Self { link, namespace, has_adapter, id: None }
    }

    /// The end of the page that follows this place and holds `tokens`.
    pub fn child(&self, tokens: &[TokenId]) -> Self {
        let bytes: Vec<u8> = tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
        let digest = sha256(&[self.link.as_ref().map_or(&[], |link| link), &bytes]);
        Self { link: Some(digest), id: Some(EventId::of(&digest)), ..*self }
    }

    /// The id of the page that ends here. The start of a sequence has none.
    pub fn id(&self, form: EventForm) -> Option<EventId> {
        self.id.map(|id| match (form == EventForm::Dynamo || self.has_adapter, &self.namespace) {
            (true, Some(namespace)) => EventId::of(&sha256(&[namespace, &id.0.to_be_bytes()])),
            _ => id,
        })
    }

    /// The ids of the whole pages of `tokens`, which follow this place. Each is hashed only when it is asked for.
    pub fn ids(self, form: EventForm, page_tokens: usize, tokens: &[TokenId]) -> impl Iterator<Item = EventId> {
        tokens.chunks_exact(page_tokens).scan(self, move |chain, page| {
            *chain = chain.child(page);
            chain.id(form)
        })
    }
}

fn frame(text: &str) -> Vec<u8> {
    if text.is_empty() { vec![0] } else { [&[1][..], &(text.len() as u64).to_le_bytes(), text.as_bytes()].concat() }
}

fn sha256(parts: &[&[u8]]) -> Digest {
    let mut context = Context::new(&SHA256);
    parts.iter().for_each(|part| context.update(part));
    context.finish().as_ref().try_into().expect("SHA-256 gives 32 bytes")
}

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::Value;

    use super::*;

    /// One list of cases that SGLang 1.0.1 itself computed.
    pub fn recorded(list: &str) -> Vec<Value> {
        let file: Value = serde_json::from_str(include_str!("../../fixtures/sglang-hashes.json")).unwrap();
        field(&file, list)
    }

    pub fn field<T: serde::de::DeserializeOwned>(case: &Value, name: &str) -> T {
        serde_json::from_value(case[name].clone()).unwrap()
    }

    pub fn namespace(case: &Value) -> Namespace {
        let text = |name| field::<Option<String>>(case, name).unwrap_or_default();
        Namespace { cache_salt: text("cache_salt"), extra_key: text("extra_key"), ..Namespace::default() }
    }

    pub const FORMS: [(EventForm, &str); 2] = [(EventForm::Default, "default"), (EventForm::Dynamo, "dynamo")];

    #[test]
    fn ids_in_both_forms_equal_those_that_sglang_computes() {
        let vectors = recorded("vectors");
        assert_eq!(vectors.len(), 20);
        for (case, (form, name)) in vectors.iter().flat_map(|case| FORMS.map(|form| (case, form))) {
            let (tokens, mut chain) = (field::<Vec<TokenId>>(case, "tokens"), EventChain::new(&namespace(case)));
            assert_eq!(chain.id(form), None);
            let ids = tokens.chunks(field(case, "page_size")).map(|page| {
                chain = chain.child(page);
                chain.id(form).unwrap()
            });
            let (signed, unsigned): (Vec<i64>, Vec<u64>) = ids.map(|id| (id.signed(), id.unsigned())).unzip();
            assert_eq!(signed, field::<Vec<i64>>(case, &format!("event_ids_{name}_i64")), "{}", case["name"]);
            assert_eq!(unsigned, field::<Vec<u64>>(case, &format!("hint_ids_{name}_u64")), "{}", case["name"]);
        }
    }
}
