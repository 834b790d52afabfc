//! Finds a constraint under which a value of one schema fails another, and that llguidance can enforce.

use serde_json::{Value, json};

use super::document::{All, Document, property_names, required, unions};
use super::overlap::property;
use crate::grammar::negation::{BOUNDS, any_text_but, beyond};
use crate::grammar::values::KINDS;

/// The limit on nesting, within a value and within unions.
const MAX_DEPTH: usize = 4;
impl Document<'_> {
    /// A schema that leaves `own` some values, all of which fail `other`. It is `true` if they do so anyway.
    pub(super) fn exclude(&self, own: &[&Value], other: &[&Value], depth: usize) -> Option<Value> {
        let both = [own, other].concat();
        let shared: Vec<&str> = KINDS.into_iter().filter(|kind| self.may_hold(&both, kind)).collect();
        if shared.is_empty() {
            return Some(json!(true));
        }
        let (own_parts, other_parts) = (self.flatten(own)?, self.flatten(other)?);
        let of_kind = |kind| match shared.contains(&kind) {
            false => Some(json!({"type": kind})),
            true if depth == MAX_DEPTH => None,
            true => Overlap { document: self, own: &own_parts, other: &other_parts, kind, depth }.constraint(),
        };
        let options: Vec<Value> =
            KINDS.into_iter().filter(|kind| self.may_hold(own, kind)).filter_map(of_kind).collect();
        // A union makes every later overlap test search its branches, so one is made only if needed.
        if options.len() > 1 { Some(json!({"anyOf": options})) } else { options.into_iter().next() }
    }
}

/// Two schemas, flattened, that may share values of one kind.
struct Overlap<'a> {
    document: &'a Document<'a>,
    own: &'a All<'a>,
    other: &'a All<'a>,
    kind: &'a str,
    depth: usize,
}

impl Overlap<'_> {
    fn constraint(&self) -> Option<Value> {
        let by_kind = || match self.kind {
            "object" => self.by_property(),
            "array" => self.by_item(),
            "string" => self.by_other_words(),
            _ => None,
        };
        self.by_own_values().or_else(by_kind).or_else(|| self.by_bound()).or_else(|| self.by_union())
    }

    /// `constraint`, if it may leave a value.
    fn viable(&self, mut constraint: Value) -> Option<Value> {
        constraint["type"] = self.kind.into();
        self.document.may_hold(&[self.own, &[&constraint][..]].concat(), self.kind).then_some(constraint)
    }

    fn by_own_values(&self) -> Option<Value> {
        let mut values = self.document.values(self.own, self.kind)?;
        values.retain(|value| {
            !self.document.may_hold(&[self.other, &[&json!({"enum": [value]})][..]].concat(), self.kind)
        });
        self.viable(json!({"enum": values}))
    }

    /// Excludes by a property. The ways are tried from the one that narrows the branch least.
    fn by_property(&self) -> Option<Value> {
        let (named, needed) = (property_names(self.own), required(self.other));
        let forbid = |name: &&str| self.viable(json!({"properties": {*name: false}}));
        let names = || named.iter().copied().chain(property_names(self.other));
        let schemas = |name| (property(self.own, name), property(self.other, name));
        let require_different = |name| {
            let (own, other) = schemas(name);
            let is_shared = KINDS.iter().any(|kind| self.document.may_hold(&[&own[..], &other].concat(), kind));
            (!is_shared).then(|| self.viable(json!({"required": [name]})))?
        };
        let require_narrowed = |name| {
            let (own, other) = schemas(name);
            let narrowed = self.document.exclude(&own, &other, self.depth + 1)?;
            self.viable(json!({"required": [name], "properties": {name: narrowed}}))
        };
        (needed.iter().filter(|name| !named.contains(name)).find_map(forbid))
            .or_else(|| names().find_map(require_different))
            .or_else(|| needed.iter().find_map(forbid))
            .or_else(|| names().find_map(require_narrowed))
    }

    fn by_item(&self) -> Option<Value> {
        let [own, other] = [self.own, self.other].map(|parts| self.document.item(parts, 0));
        self.viable(json!({"minItems": 1, "items": self.document.exclude(&own, &other, self.depth + 1)?}))
    }

    fn by_other_words(&self) -> Option<Value> {
        let words: Vec<&str> =
            self.document.values(self.other, "string")?.into_iter().filter_map(Value::as_str).collect();
        self.viable(json!({"pattern": any_text_but(&words)}))
    }

    fn by_bound(&self) -> Option<Value> {
        let mut bounds = BOUNDS.iter().filter(|(kind, ..)| *kind == self.kind);
        bounds.find_map(|bound| self.other.iter().find_map(|part| self.viable(beyond(bound, part)?)))
    }

    /// A value fails a union by failing every branch.
    fn by_union(&self) -> Option<Value> {
        let kind = json!({"type": self.kind});
        unions(self.other).into_iter().find_map(|branches| {
            let mut all = Vec::new();
            for branch in branches {
                let own: All = self.own.iter().copied().chain([&kind]).chain(&all).collect();
                all.push(self.document.exclude(&own, &[branch], self.depth + 1)?);
            }
            self.viable(json!({"allOf": all}))
        })
    }
}
