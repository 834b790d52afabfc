//! Reads a schema as a validator would: its draft, its references, and what applies to a value and its parts.

use std::collections::{HashMap, HashSet};

use percent_encoding::percent_decode_str;
use reqwest::Url;
use serde_json::Value;

use crate::grammar::schema::{NAMING, Schema};

/// Schemas that all apply to one value.
pub(super) type All<'a> = Vec<&'a Value>;

/// A `oneOf`.
pub(super) struct Site<'a> {
    /// JSON pointers: to its parent, and to the schema from which references there start.
    pub path: String,
    pub root: String,
    pub parent: &'a Value,
    pub branches: &'a [Value],
}

#[derive(Default)]
pub(super) struct Document<'a> {
    pub sites: Vec<Site<'a>>,
    /// The schema's draft, if that is 4, 6 or 7.
    old_draft: Option<u8>,
    /// Subschemas, by their `$id` or anchor.
    named: HashMap<Url, &'a Value>,
    /// The target of each `$ref`, by the address of the schema that has it.
    references: HashMap<*const Schema, Url>,
}

impl<'a> Document<'a> {
    pub fn new(schema: &'a Value) -> Self {
        let dialect = schema["$schema"].as_str().unwrap_or_default();
        let old_draft = [4, 6, 7].into_iter().find(|draft| dialect.contains(&format!("draft-0{draft}")));
        let (mut document, base) = (Self { old_draft, ..Self::default() }, Url::parse("json-schema:///").unwrap());
        document.named.insert(base.clone(), schema);
        document.visit(schema, "", "", &base);
        document
    }

    /// Indexes `value`. It visits every part, because a reference can make a schema of any of them.
    fn visit(&mut self, value: &'a Value, path: &str, root: &str, base: &Url) {
        for (index, item) in value.as_array().into_iter().flatten().enumerate() {
            self.visit(item, &format!("{path}/{index}"), root, base);
        }
        let Value::Object(schema) = value else { return };
        let id = value[if self.old_draft == Some(4) { "id" } else { "$id" }].as_str();
        let id = id.and_then(|id| base.join(id.trim_end_matches('#')).ok());
        let (root, base) = id.as_ref().filter(|id| id.fragment().is_none()).map_or((root, base), |id| (path, id));
        let anchor = value["$anchor"].as_str().and_then(|anchor| base.join(&format!("#{anchor}")).ok());
        for name in id.iter().cloned().chain(anchor) {
            self.named.entry(name).or_insert(value);
        }
        let reference = value["$ref"].as_str().and_then(|reference| base.join(reference).ok());
        self.references.extend(reference.map(|reference| (std::ptr::from_ref(schema), reference)));
        if let Some(branches) = value["oneOf"].as_array() {
            self.sites.push(Site { path: path.into(), root: root.into(), parent: value, branches });
        }
        let within = |path: &str, key: &str| format!("{path}/{}", key.replace('~', "~0").replace('/', "~1"));
        for (keyword, inner) in schema.iter().filter(|(keyword, _)| !["const", "enum"].contains(&&***keyword)) {
            let path = within(path, keyword);
            match inner.as_object().filter(|_| NAMING.contains(&&**keyword)) {
                Some(named) => named.iter().for_each(|(name, it)| self.visit(it, &within(&path, name), root, base)),
                None => self.visit(inner, &path, root, base),
            }
        }
    }

    fn target(&self, schema: &Schema) -> Option<&'a Value> {
        let mut url = self.references.get(&std::ptr::from_ref(schema))?.clone();
        let Some(pointer) = pointer(&format!("#{}", url.fragment().unwrap_or_default())) else {
            return self.named.get(&url).copied();
        };
        url.set_fragment(None);
        self.named.get(&url)?.pointer(&pointer)
    }

    /// The schemas in `all`, with those that `$ref` and `allOf` add. None if one is `false`. What is added to the end of
    /// `all` changes only the end of the result.
    pub fn flatten<'b>(&'b self, all: &[&'b Value]) -> Option<All<'b>> {
        let (mut waiting, mut seen, mut parts) =
            (All::from_iter(all.iter().rev().copied()), HashSet::new(), Vec::new());
        while let Some(value) = waiting.pop() {
            match value {
                Value::Bool(false) => return None,
                Value::Object(schema) if seen.insert(std::ptr::from_ref(schema)) => {
                    waiting.extend(self.target(schema));
                    // Old drafts ignore what stands beside a reference.
                    if self.old_draft.is_none() || !schema.contains_key("$ref") {
                        waiting.extend(value["allOf"].as_array().into_iter().flatten());
                        parts.push(value);
                    }
                }
                _ => {}
            }
        }
        Some(parts)
    }

    /// The lists of values that `enum` and `const` allow.
    pub fn listed<'b>(&self, part: &'b Value) -> impl Iterator<Item = &'b [Value]> + use<'b> {
        let only = part.get("const").filter(|_| self.old_draft != Some(4)).map(std::slice::from_ref);
        only.into_iter().chain(part["enum"].as_array().map(Vec::as_slice))
    }

    /// What applies to an array's item at `index`.
    pub fn item<'b>(&self, parts: &[&'b Value], index: usize) -> All<'b> {
        let of = |part: &&'b Value| match part["items"].as_array() {
            Some(tuple) => tuple.get(index).or(part.get("additionalItems")),
            None => part["prefixItems"].get(index).filter(|_| self.old_draft.is_none()).or(part.get("items")),
        };
        parts.iter().filter_map(of).collect()
    }
}

/// The JSON pointer in a reference such as `#/$defs/a`.
pub(super) fn pointer(reference: &str) -> Option<String> {
    let fragment = reference.strip_prefix('#').filter(|fragment| fragment.is_empty() || fragment.starts_with('/'))?;
    Some(percent_decode_str(fragment).decode_utf8_lossy().into_owned())
}

/// The branches of each `anyOf` and `oneOf` among `parts`.
pub(super) fn unions<'b>(parts: &[&'b Value]) -> Vec<&'b [Value]> {
    let of = |part: &&'b Value| ["anyOf", "oneOf"].map(|keyword| part[keyword].as_array().map(Vec::as_slice));
    parts.iter().flat_map(of).flatten().collect()
}

pub(super) fn required<'b>(parts: &[&'b Value]) -> Vec<&'b str> {
    parts.iter().filter_map(|part| part["required"].as_array()).flatten().filter_map(Value::as_str).collect()
}

pub(super) fn property_names<'b>(parts: &[&'b Value]) -> Vec<&'b str> {
    parts.iter().filter_map(|part| part["properties"].as_object()).flat_map(Schema::keys).map(String::as_str).collect()
}
