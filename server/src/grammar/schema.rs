//! What is done to a JSON schema before llguidance sees it.

use serde_json::{Map, Value};

use crate::tools::list_required;

pub(crate) type Schema = Map<String, Value>;

/// Keywords whose value names schemas, and those whose value is a schema or a list of them.
pub(super) const NAMING: [&str; 6] =
    ["properties", "patternProperties", "$defs", "definitions", "dependencies", "dependentSchemas"];
const HOLDING: &str = "items prefixItems additionalItems additionalProperties allOf anyOf oneOf not if then else contains \
    propertyNames unevaluatedProperties";
/// llguidance takes these for constraints. It refuses some, and the others cannot stand beside a recursive reference.
const ANNOTATIONS: &str = "discriminator deprecated contentSchema nullable example";
/// The formats that are enforced. Any other is only an annotation.
const FORMATS: &str = "date-time time date duration email hostname ipv4 ipv6 uuid uri";
/// A tool that is not strict is not held to these. Each can be enforced only in part, or only in some formats.
const SKIPPED: &str = "uniqueItems contains minContains maxContains unevaluatedItems not if then else dependencies \
    dependentRequired dependentSchemas propertyNames minProperties maxProperties unevaluatedProperties";
/// A keyword that marks a schema whose `oneOf` or patterns are skipped, not refused, where it cannot be enforced.
pub(super) const LENIENT: &str = "x-baton-lenient";

/// A copy of `schema` without unknown formats. Unless `is_strict`, it also lacks the keywords that might be refused.
pub(super) fn enforceable(schema: &Schema, is_strict: bool) -> Schema {
    let mut schema = schema.clone();
    prune(&mut schema, is_strict);
    schema
}

fn is_among(words: &str, word: &str) -> bool {
    words.split(' ').any(|other| other == word)
}

fn prune(schema: &mut Schema, is_strict: bool) {
    schema.retain(|keyword, value| match (&**keyword, value.as_str()) {
        ("format", Some(format)) => is_among(FORMATS, format),
        (LENIENT, _) => false,
        _ => !is_among(ANNOTATIONS, keyword) && (is_strict || !is_among(SKIPPED, keyword)),
    });
    if !is_strict && ["oneOf", "pattern", "patternProperties"].iter().any(|keyword| schema.contains_key(*keyword)) {
        schema.insert(LENIENT.into(), true.into());
    }
    if !is_strict && schema.get("additionalProperties") == Some(&Value::Bool(false)) {
        list_required(schema);
    }
    subschemas(schema).for_each(|inner| prune(inner, is_strict));
}

pub(super) fn subschemas(schema: &mut Schema) -> impl Iterator<Item = &mut Schema> {
    let inner = schema.iter_mut().flat_map(|(keyword, value)| {
        match (value, NAMING.contains(&&**keyword), is_among(HOLDING, keyword)) {
            (Value::Object(named), true, _) => named.values_mut().collect(),
            (Value::Array(list), _, true) => list.iter_mut().collect(),
            (one, _, true) => vec![one],
            _ => Vec::new(),
        }
    });
    inner.filter_map(Value::as_object_mut)
}

pub(super) fn add_constraints(schema: &mut Schema, constraints: Vec<Value>) {
    if !constraints.is_empty()
        && let Value::Array(all) = schema.entry("allOf").or_insert(Value::Array(Vec::new()))
    {
        all.extend(constraints);
    }
}

pub(super) fn any_of(schemas: impl Iterator<Item = Value>) -> Schema {
    Schema::from_iter([("anyOf".to_owned(), schemas.collect())])
}

/// A schema within another, whose references still start from its own root. Older drafts would ignore the `$id`.
pub(super) fn nested(mut schema: Schema, name: &str) -> Value {
    schema.retain(|keyword, _| keyword != "x-guidance" && keyword != "$schema");
    schema.insert("$id".into(), format!("json-schema:///{name}").into());
    schema.into()
}

/// The length of the longest regex. It visits every part, because a reference can make a schema of any of them.
pub(super) fn longest_pattern(schema: &Schema) -> usize {
    fn within(value: &Value) -> usize {
        let items = value.as_array().into_iter().flatten().map(within);
        items.chain(value.as_object().map(longest_pattern)).max().unwrap_or(0)
    }
    let keys = schema.get("patternProperties").and_then(Value::as_object).into_iter().flat_map(Map::keys);
    let own = keys.map(String::len).chain(schema.get("pattern").and_then(Value::as_str).map(str::len));
    own.chain(schema.values().map(within)).max().unwrap_or(0)
}
