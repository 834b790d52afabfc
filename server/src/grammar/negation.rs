//! The ways in which a value can fail a schema, each as a schema that llguidance can enforce.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::values::{KINDS, kind_of, types};
use crate::tools::referenced;

const MAX_DEPTH: usize = 8;

/// A bound on a kind, the bound that contradicts it, and what to add to a count for that.
pub(super) type Bound = (&'static str, &'static str, &'static str, i64);

pub(super) const BOUNDS: [Bound; 8] = [
    ("string", "minLength", "maxLength", -1),
    ("string", "maxLength", "minLength", 1),
    ("array", "minItems", "maxItems", -1),
    ("array", "maxItems", "minItems", 1),
    ("number", "minimum", "exclusiveMaximum", 0),
    ("number", "maximum", "exclusiveMinimum", 0),
    ("number", "exclusiveMinimum", "maximum", 0),
    ("number", "exclusiveMaximum", "minimum", 0),
];

/// A schema whose values all fail `schema`, if one is known. It may leave out some that fail.
pub(super) fn negate(root: &Value, schema: &Value) -> Option<Value> {
    let allows_all = *schema == true || schema.as_object().is_some_and(|keywords| keywords.is_empty());
    if allows_all { Some(json!(false)) } else { any_way(root, schema, 0) }
}

fn any_way(root: &Value, schema: &Value, depth: usize) -> Option<Value> {
    Some(ways(root, schema, depth)).filter(|ways| !ways.is_empty()).map(|ways| json!({"anyOf": ways}))
}

fn ways(root: &Value, schema: &Value, depth: usize) -> Vec<Value> {
    if *schema == false {
        return vec![json!(true)];
    }
    if depth == MAX_DEPTH {
        return Vec::new();
    }
    // Old drafts ignore what stands beside a reference.
    if schema.get("$ref").is_some() {
        // The branches of a `oneOf` have been narrowed, so a value that fails one may meet what the client wrote.
        let target = referenced(root, schema).filter(|_| !schema["$ref"].to_string().contains("oneOf"));
        return target.map(|target| ways(root, target, depth + 1)).unwrap_or_default();
    }
    let list = |keyword: &str| schema[keyword].as_array().into_iter().flatten();
    let mut found: Vec<Value> = list("allOf").flat_map(|part| ways(root, part, depth + 1)).collect();
    let branches = list("anyOf").map(|branch| any_way(root, branch, depth + 1)).collect::<Option<Vec<_>>>();
    found.extend(branches.filter(|all| !all.is_empty()).map(|all| json!({"allOf": all})));
    found.extend(schema.get("not").cloned());

    if let Some(names) = types(schema) {
        found.extend(other_kinds(|kind| names.contains(&kind) || kind == "number" && names.contains(&"integer")));
    }
    let lists = [schema.get("const").map(std::slice::from_ref), schema["enum"].as_array().map(Vec::as_slice)];
    found.extend(lists.into_iter().flatten().flat_map(other_values));
    found.extend(BOUNDS.iter().filter_map(|bound| beyond(bound, schema)));
    let lacking = |pattern| json!({"type": "string", "pattern": format!("^(?!(?s:.*)(?:{pattern}))")});
    found.extend(schema["pattern"].as_str().map(lacking));

    let required = list("required").filter_map(Value::as_str);
    found.extend(required.map(|name| json!({"type": "object", "properties": {name: false}})));
    found.extend(schema["properties"].as_object().into_iter().flatten().filter_map(|(name, property)| {
        Some(json!({"type": "object", "required": [name], "properties": {name: any_way(root, property, depth + 1)?}}))
    }));
    found
}

fn other_kinds(is_excluded: impl Fn(&str) -> bool) -> Option<Value> {
    let others: Vec<&str> = KINDS.into_iter().filter(|kind| !is_excluded(kind)).collect();
    (!others.is_empty()).then(|| json!({"type": others}))
}

fn other_values(values: &[Value]) -> Vec<Value> {
    let is_listed = |kind: &str| values.iter().any(|value| kind_of(value) == kind);
    let mut found = Vec::from_iter(other_kinds(is_listed));
    let flags = [false, true].into_iter().filter(|&flag| is_listed("boolean") && !values.contains(&json!(flag)));
    found.extend(flags.map(|flag| json!({"const": flag})));
    let words: Vec<&str> = values.iter().filter_map(Value::as_str).collect();
    found.extend((!words.is_empty()).then(|| json!({"type": "string", "pattern": any_text_but(&words)})));
    let mut numbers: Vec<f64> = values.iter().filter_map(Value::as_f64).collect();
    numbers.sort_by(f64::total_cmp);
    found.extend(numbers.first().map(|least| json!({"type": "number", "exclusiveMaximum": least})));
    found.extend(numbers.last().map(|most| json!({"type": "number", "exclusiveMinimum": most})));
    let gaps = numbers.windows(2).filter(|pair| pair[0] < pair[1]);
    found.extend(gaps.map(|pair| json!({"type": "number", "exclusiveMinimum": pair[0], "exclusiveMaximum": pair[1]})));
    found
}

/// The values on the wrong side of a bound, if `schema` has it.
pub(super) fn beyond(&(kind, keyword, opposite, step): &Bound, schema: &Value) -> Option<Value> {
    let bound = schema[keyword].as_number()?;
    let bound = if step == 0 { json!(bound) } else { json!(bound.as_u64()?.checked_add_signed(step)?) };
    Some(json!({opposite: bound, "type": kind}))
}

/// A regex for any text but `words`. Such a text differs from them after some prefix, or ends early.
pub(super) fn any_text_but(words: &[&str]) -> String {
    let spell = |text: &str| text.chars().map(|c| format!("\\x{{{:x}}}", u32::from(c))).collect::<String>();
    let mut next = BTreeMap::<&str, String>::new();
    for word in words {
        word.char_indices().for_each(|(at, c)| next.entry(&word[..at]).or_default().push(c));
        next.entry(word).or_default();
    }
    let after = |(prefix, next): (&&str, &String)| {
        let other = if next.is_empty() { "(?s:.)".to_owned() } else { format!("[^{}]", spell(next)) };
        format!("{}(?:{other}(?s:.*)){}", spell(prefix), if words.contains(prefix) { "" } else { "?" })
    };
    format!("^(?:{})$", next.iter().map(after).collect::<Vec<_>>().join("|"))
}
