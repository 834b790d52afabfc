//! Tells most branches of a long `oneOf` apart by their discriminators. A full search for each pair would take seconds.

use serde_json::Value;

use super::document::{Document, property_names, required};
use super::overlap::property;
use crate::grammar::values::{are_equal, types};

/// The lists of values that a schema keeps to.
pub(super) struct Tags<'a>(Vec<Tag<'a>>);

struct Tag<'a> {
    /// The property's name, or `None` for the value itself.
    name: Option<&'a str>,
    values: &'a [Value],
    /// Whether every value of the schema has it.
    is_present: bool,
}

impl Document<'_> {
    pub(super) fn tags<'b>(&'b self, all: &[&'b Value]) -> Tags<'b> {
        let parts = self.flatten(all).unwrap_or_default();
        let shortest = |parts: &[&'b Value]| parts.iter().flat_map(|it| self.listed(it)).min_by_key(|list| list.len());
        let is_object = parts.iter().any(|part| types(part).is_some_and(|types| types == ["object"]));
        let present = if is_object { required(&parts) } else { Vec::new() };
        let of_property = |name| {
            let values = shortest(&self.flatten(&property(&parts, name))?)?;
            Some(Tag { name: Some(name), values, is_present: present.contains(&name) })
        };
        let own = shortest(&parts).map(|values| Tag { name: None, values, is_present: true });
        Tags(own.into_iter().chain(property_names(&parts).into_iter().filter_map(of_property)).collect())
    }
}

impl Tags<'_> {
    /// True is a proof that no value meets both schemas.
    pub fn excludes(&self, other: &Tags) -> bool {
        let conflict = |a: &Tag, b: &Tag| {
            a.name == b.name
                && (a.is_present || b.is_present)
                && !a.values.iter().any(|a| b.values.iter().any(|b| are_equal(a, b)))
        };
        self.0.iter().any(|a| other.0.iter().any(|b| conflict(a, b)))
    }
}
