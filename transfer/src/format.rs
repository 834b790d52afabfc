//! What two workers must agree on before one may use the other's pages.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Named facts, such as the protocol version, tokenizer, numerics, KV type and page size. It is a map of strings, so
/// any two versions of Baton can compare theirs and name the difference.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Format(BTreeMap<String, String>);

/// The fields in which a peer differs, each with both values.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the workers differ in {0}")]
pub struct Mismatch(String);

impl Mismatch {
    /// The fields and their values, without the sentence around them.
    pub fn differences(&self) -> &str {
        &self.0
    }
}

impl Format {
    /// Builds a format from the model's facts, and adds the protocol version.
    pub fn new<'a>(facts: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let mut fields = BTreeMap::from([("protocol".to_owned(), crate::protocol::VERSION.to_string())]);
        fields.extend(facts.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())));
        Self(fields)
    }

    /// Each field and its value.
    pub fn fields(&self) -> &BTreeMap<String, String> {
        &self.0
    }

    /// Succeeds if `peer` is the same in every field.
    pub fn check(&self, peer: &Self) -> Result<(), Mismatch> {
        let names: std::collections::BTreeSet<_> = self.0.keys().chain(peer.0.keys()).collect();
        let show = |format: &Self, name| format.0.get(name).map_or("nothing".into(), |value| format!("{value:?}"));
        let differences: Vec<String> = names
            .into_iter()
            .filter(|&name| self.0.get(name) != peer.0.get(name))
            .map(|name| format!("{} ({} here, {} there)", name.escape_debug(), show(self, name), show(peer, name)))
            .collect();
        if differences.is_empty() { Ok(()) } else { Err(Mismatch(differences.join(" and "))) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mismatch_names_each_field_and_both_values() {
        let ours = Format::new([("page_size", "16"), ("weights", "abc")]);
        assert_eq!(ours.check(&ours), Ok(()));
        let theirs = Format::new([("page_size", "32"), ("weights", "abc"), ("new", "1")]);
        assert_eq!(
            ours.check(&theirs).unwrap_err().to_string(),
            r#"the workers differ in new (nothing here, "1" there) and page_size ("16" here, "32" there)"#
        );
    }
}
