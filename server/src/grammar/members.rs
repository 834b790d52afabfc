//! Takes a schema apart, for formats whose arguments are not JSON. A keyword that they cannot enforce is refused.

use serde_json::Value;

use super::rules::{Refusal, unenforceable};
use super::schema::{LENIENT, Schema, subschemas};
use crate::fields::shorten;
use crate::tools::{Types, referenced};

/// The keywords that constrain a value of any type, an object, and an array.
pub(super) const ANY_KEYWORDS: &str = "$ref $dynamicRef $recursiveRef allOf anyOf oneOf not if const enum";
pub(super) const OBJECT_KEYWORDS: &str = "properties required additionalProperties patternProperties propertyNames \
    minProperties maxProperties dependencies dependentRequired dependentSchemas unevaluatedProperties";
pub(super) const ARRAY_KEYWORDS: &str =
    "items prefixItems additionalItems minItems maxItems uniqueItems contains unevaluatedItems";
/// The names of properties that a schema does not list.
pub(super) const FREE_KEY: &str = "/[A-Za-z_][A-Za-z0-9_]{0,63}/";
const MAX_KEY_BYTES: usize = 256;
const MAX_REFERENCES: usize = 16;
pub(super) static ANYTHING: Value = Value::Bool(true);

pub(super) struct Member<'a> {
    pub key: &'a str,
    pub schema: &'a Value,
    pub is_required: bool,
}

pub(super) enum Members<'a> {
    /// An answer has no others, even if the schema allows them.
    Listed(Vec<Member<'a>>),
    /// The schema lists none, and gives this schema to all.
    Free(&'a Value),
}

/// A tool's schema, if all its references start from its root.
pub(super) fn root(mut schema: Schema) -> Result<Value, Refusal> {
    fn has_id(schema: &mut Schema) -> bool {
        schema.contains_key("$id") || subschemas(schema).any(has_id)
    }
    let has_inner_id = subschemas(&mut schema).any(has_id);
    let root = Value::Object(schema);
    if has_inner_id && root.to_string().contains("\"$ref\"") { Err(unenforceable("inner $id")) } else { Ok(root) }
}

/// Refuses any keyword among `groups` that `schema` has, unless it is among `enforced`.
pub(super) fn allow_only(schema: &Value, groups: &[&str], enforced: &str) -> Result<(), Refusal> {
    let mut keywords = groups.iter().flat_map(|group| group.split(' '));
    let other = keywords.find(|keyword| schema.get(keyword).is_some() && !enforced.split(' ').any(|it| it == *keyword));
    other.map_or(Ok(()), |keyword| Err(unenforceable(keyword)))
}

/// The branches of a schema's `anyOf` or `oneOf` that allow one of `types`. A `oneOf` may have only one of those, unless
/// it is lenient.
pub(super) fn branches<'a>(
    root: &Value,
    schema: &'a Value,
    keyword: &str,
    types: Types,
) -> Result<Vec<&'a Value>, Refusal> {
    let all = schema[keyword].as_array().ok_or_else(|| unenforceable(keyword))?;
    let fitting: Vec<&Value> = all.iter().filter(|branch| Types::of(root, branch).has(types)).collect();
    let may_overlap = keyword == "oneOf" && fitting.len() > 1 && schema.get(LENIENT).is_none();
    if may_overlap || fitting.is_empty() { Err(unenforceable(keyword)) } else { Ok(fitting) }
}

/// The schema of an object or an array that `schema` stands for, through references and through `allOf`s of one part.
pub(super) fn resolve<'a>(root: &'a Value, mut schema: &'a Value) -> Result<&'a Value, Refusal> {
    for _ in 0..MAX_REFERENCES {
        let (keyword, target) = match schema["allOf"].as_array().map(Vec::as_slice) {
            Some([only]) => ("allOf", only),
            _ if schema.get("$ref").is_none() => return Ok(schema),
            _ => ("$ref", referenced(root, schema).ok_or_else(|| unenforceable("$ref"))?),
        };
        allow_only(schema, &[ANY_KEYWORDS, OBJECT_KEYWORDS, ARRAY_KEYWORDS], keyword)?;
        schema = target;
    }
    Err(unenforceable("$ref"))
}

/// The members of an object. A key may have none of the characters in `barred`, with which the format ends keys.
pub(super) fn of<'a>(root: &Value, schema: &'a Value, barred: &str) -> Result<Members<'a>, Refusal> {
    allow_only(schema, &[ANY_KEYWORDS, OBJECT_KEYWORDS], "properties required additionalProperties")?;
    let other = schema.get("additionalProperties").unwrap_or(&ANYTHING);
    let mut required: std::collections::BTreeSet<&str> =
        schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let listed = schema["properties"].as_object().into_iter().flatten();
    let mut members: Vec<Member> =
        listed.map(|(key, schema)| Member { key, schema, is_required: required.remove(key.as_str()) }).collect();
    members.extend(required.into_iter().map(|key| Member { key, schema: other, is_required: true }));
    if members.is_empty() && *other != false {
        return Ok(Members::Free(other));
    }
    members.retain(|member| member.is_required || Types::of(root, member.schema) != Types::NONE);
    let is_spelled = |key: &str| {
        (1..=MAX_KEY_BYTES).contains(&key.len())
            && key == key.trim()
            && !key.contains(|it: char| it.is_control() || barred.contains(it))
    };
    match members.iter().find(|member| !is_spelled(member.key)) {
        Some(member) => Err(format!("the name {:?} cannot be written there", shorten(member.key))),
        None => Ok(Members::Listed(members)),
    }
}
