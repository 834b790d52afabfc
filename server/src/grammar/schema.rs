//! What is done to a JSON schema before llguidance sees it.

use serde_json::{Map, Value};

pub(crate) type Schema = Map<String, Value>;

/// Keywords whose value names schemas, and those whose value is a schema or a list of them.
pub(super) const NAMING: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
const HOLDING: [&str; 7] =
    ["items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"];
/// The formats that are enforced. Any other is only an annotation.
const FORMATS: &str = "date-time time date duration email hostname ipv4 ipv6 uuid uri";
const UNENFORCEABLE: &str = "uniqueItems contains minContains maxContains unevaluatedItems not if then else dependencies \
    dependentRequired dependentSchemas propertyNames minProperties maxProperties unevaluatedProperties";
const LOOKAROUND: [&str; 4] = ["(?=", "(?!", "(?<=", "(?<!"];
/// A keyword that marks a `oneOf` which is skipped, not refused, where it cannot be enforced.
pub(super) const LENIENT: &str = "x-baton-lenient";

/// A copy of `schema` without unknown formats. Unless `is_strict`, it also lacks the keywords that cannot be enforced.
pub(super) fn enforceable(schema: &Schema, is_strict: bool) -> Schema {
    let mut schema = schema.clone();
    prune(&mut schema, is_strict);
    schema
}

fn prune(schema: &mut Schema, is_strict: bool) {
    let is_among = |words: &str, word: &str| words.split(' ').any(|other| other == word);
    schema.retain(|keyword, value| match (&**keyword, value.as_str()) {
        ("format", Some(format)) => is_among(FORMATS, format),
        (LENIENT, _) => false,
        // An annotation, but llguidance takes it for a constraint, which cannot stand beside a recursive reference.
        ("discriminator", _) => false,
        _ if is_strict => true,
        ("pattern", Some(pattern)) => !LOOKAROUND.iter().any(|opening| pattern.contains(opening)),
        _ => !is_among(UNENFORCEABLE, keyword),
    });
    if !is_strict && schema.contains_key("oneOf") {
        schema.insert(LENIENT.into(), true.into());
    }
    subschemas(schema).for_each(|inner| prune(inner, is_strict));
}

pub(super) fn subschemas(schema: &mut Schema) -> impl Iterator<Item = &mut Schema> {
    let inner = schema.iter_mut().flat_map(|(keyword, value)| {
        match (value, NAMING.contains(&&**keyword), HOLDING.contains(&&**keyword)) {
            (Value::Object(named), true, _) => named.values_mut().collect(),
            (Value::Array(list), _, true) => list.iter_mut().collect(),
            (one, _, true) => vec![one],
            _ => Vec::new(),
        }
    });
    inner.filter_map(Value::as_object_mut)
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
