//! Rewrites the keywords that llguidance lacks as ones that it has. The result allows the same values, or fewer.
//!
//! A keyword that cannot be rewritten stays, and llguidance refuses it by its name if an answer can reach it.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::lookaround;
use super::negation::negate;
use super::schema::{LENIENT, Schema, add_constraints, subschemas};
use super::strings::format_regex;
use crate::tools::referenced;

const DEPENDENCIES: [&str; 3] = ["dependencies", "dependentRequired", "dependentSchemas"];
/// The most schemas that are searched for the properties of one object.
const MAX_PARTS: usize = 64;
const MAX_CONTAINED: u64 = 64;

/// Gives constraints that take the place of some keywords of a schema, which is a part of the root schema.
type Rule = fn(root: &Value, schema: &mut Schema) -> Option<Vec<Value>>;

/// A rule is tried if a schema has any of its keywords. If it succeeds, they are removed.
const RULES: [(&[&str], Rule); 6] = [
    (&["not"], |root, schema| Some(vec![negate(root, &schema["not"])?])),
    (&["if", "then", "else"], condition),
    (&DEPENDENCIES, dependencies),
    (&["propertyNames"], property_names),
    (&["unevaluatedProperties"], unevaluated_properties),
    (&["contains", "minContains"], contained),
];

/// Rewrites `schema`, which is the root schema of one Lark rule. Adds the names of the properties that have `uniqueItems`
/// to `set_names`, because no grammar can enforce that.
pub(super) fn rewrite(schema: &mut Value, set_names: &mut BTreeSet<String>) {
    let root = schema.clone();
    schema.as_object_mut().into_iter().for_each(|schema| visit(&root, schema, set_names));
}

/// It goes from the outside in, so that nothing is narrowed before it is negated.
fn visit(root: &Value, schema: &mut Schema, set_names: &mut BTreeSet<String>) {
    let own_root = schema.get("$id").and_then(Value::as_str).filter(|id| !id.starts_with('#'));
    let own_root = own_root.map(|_| Value::Object(schema.clone()));
    let root = own_root.as_ref().unwrap_or(root);
    for (keywords, rule) in RULES {
        if keywords.iter().any(|keyword| schema.contains_key(*keyword))
            && let Some(constraints) = rule(root, schema)
        {
            schema.retain(|keyword, _| !keywords.contains(&&**keyword));
            add_constraints(schema, constraints);
        }
    }
    patterns(schema);
    let has_one_item = schema.get("maxItems").and_then(Value::as_u64).is_some_and(|most| most <= 1);
    if has_one_item || schema.get("uniqueItems") == Some(&json!(false)) {
        schema.shift_remove("uniqueItems");
    }
    for (name, property) in schema.get_mut("properties").and_then(Value::as_object_mut).into_iter().flatten() {
        if take_unique_items(property) {
            set_names.insert(name.clone());
        }
    }
    subschemas(schema).for_each(|inner| visit(root, inner, set_names));
}

fn take_unique_items(schema: &mut Value) -> bool {
    let Some(schema) = schema.as_object_mut() else { return false };
    let own = schema.shift_remove("uniqueItems") == Some(json!(true));
    let unions = schema.iter_mut().filter(|(keyword, _)| ["allOf", "anyOf", "oneOf"].contains(&&***keyword));
    let branches = unions.filter_map(|(_, branches)| branches.as_array_mut()).flatten();
    branches.map(take_unique_items).fold(own, |any, is_set| any | is_set)
}

fn patterns(schema: &mut Schema) {
    let is_lenient = schema.contains_key(LENIENT);
    match schema.get("pattern").and_then(Value::as_str).map(lookaround::as_several) {
        Some(Some(mut patterns)) => {
            schema["pattern"] = patterns.pop().into();
            add_constraints(schema, patterns.into_iter().map(|pattern| json!({"pattern": pattern})).collect());
        }
        Some(None) if is_lenient => _ = schema.shift_remove("pattern"),
        _ => {}
    }
    if let Some(Value::Object(by_pattern)) = schema.get_mut("patternProperties") {
        let mut plain = Schema::new();
        for (pattern, property) in std::mem::take(by_pattern) {
            let Some(key) = lookaround::as_one(&pattern).or((!is_lenient).then_some(pattern)) else { continue };
            // Two patterns may turn out to be the same, and then both schemas apply.
            let both = |other: &mut Value| *other = json!({"allOf": [other.take(), property]});
            plain.entry(key).and_modify(both).or_insert(property);
        }
        *by_pattern = plain;
    }
}

fn condition(root: &Value, schema: &mut Schema) -> Option<Vec<Value>> {
    let Some(condition) = schema.get("if") else { return Some(Vec::new()) };
    let [then, otherwise] = ["then", "else"].map(|keyword| schema.get(keyword).unwrap_or(&Value::Bool(true)));
    Some(vec![json!({"anyOf": [{"allOf": [condition, then]}, {"allOf": [negate(root, condition)?, otherwise]}]})])
}

fn dependencies(_: &Value, schema: &mut Schema) -> Option<Vec<Value>> {
    let all = schema.iter().filter(|(keyword, _)| DEPENDENCIES.contains(&&***keyword));
    let either = |(name, needed): (&String, &Value)| {
        let needed = if needed.is_array() { json!({"required": needed}) } else { needed.clone() };
        json!({"anyOf": [{"properties": {name: false}}, {"allOf": [{"type": "object", "required": [name]}, needed]}]})
    };
    Some(all.filter_map(|(_, by_name)| by_name.as_object()).flatten().map(either).collect())
}

fn property_names(root: &Value, schema: &mut Schema) -> Option<Vec<Value>> {
    let mut names = &schema["propertyNames"];
    if names.get("$ref").is_some() {
        names = referenced(root, names).filter(|_| constraints_of(names).all(|(keyword, _)| keyword == "$ref"))?;
    }
    if *names == false {
        return Some(vec![json!({"additionalProperties": false})]);
    }
    let (mut found, mut patterns) = (Vec::new(), Vec::new());
    for (keyword, value) in constraints_of(names) {
        match keyword {
            "type" if value == "string" => {}
            "enum" | "const" => {
                let listed = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
                let listed: Value = listed.iter().filter_map(Value::as_str).map(|name| (name, true)).collect();
                found.push(json!({"properties": listed, "additionalProperties": false}));
            }
            "pattern" => patterns.push(value.as_str()?.to_owned()),
            "minLength" => patterns.push(format!("^(?s:.){{{},}}$", value.as_u64()?)),
            "maxLength" => patterns.push(format!("^(?s:.){{0,{}}}$", value.as_u64()?)),
            "format" => patterns.push(format!("^(?:{})$", format_regex(value.as_str()?)?)),
            _ => return None,
        }
    }
    let all_of = |patterns: &[String]| match patterns {
        [only] => lookaround::as_one(only),
        _ => lookaround::as_one(&format!(
            "^{}",
            patterns.iter().map(|it| format!("(?=(?s:.*)(?:{it}))")).collect::<String>()
        )),
    };
    match schema.get("patternProperties").and_then(Value::as_object) {
        _ if patterns.is_empty() => {}
        None => found.push(json!({"patternProperties": {all_of(&patterns)?: true}, "additionalProperties": false})),
        // llguidance takes no two patterns that overlap, so the schema's own are narrowed.
        Some(own) if !schema.contains_key("properties") => {
            let narrow = |(own, property): (&String, &Value)| {
                Some((all_of(&[&patterns[..], std::slice::from_ref(own)].concat())?, property.clone()))
            };
            let narrowed = own.iter().map(narrow).collect::<Option<Schema>>().filter(|it| it.len() == own.len())?;
            schema["patternProperties"] = narrowed.into();
            schema.insert("additionalProperties".into(), json!(false));
        }
        Some(_) => return None,
    }
    Some(found)
}

/// The keywords of `schema` that are not annotations.
fn constraints_of(schema: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let keywords = schema.as_object().into_iter().flatten().map(|(keyword, value)| (&**keyword, value));
    keywords.filter(|(keyword, _)| !["title", "description", "default", "examples", "$comment"].contains(keyword))
}

fn unevaluated_properties(root: &Value, schema: &mut Schema) -> Option<Vec<Value>> {
    if schema.contains_key("additionalProperties") || schema["unevaluatedProperties"] == true {
        return Some(Vec::new());
    }
    Some(vec![closed(root, &schema.clone().into(), &schema["unevaluatedProperties"], Schema::new(), 0)?])
}

/// A schema that holds all properties to `other`, but for those that `listed` has, and those that `schema` surely lists.
fn closed(root: &Value, schema: &Value, other: &Value, mut listed: Schema, depth: usize) -> Option<Value> {
    let (mut waiting, mut unions, mut visited) = (vec![schema], Vec::new(), 0);
    while let Some(part) = waiting.pop() {
        visited += 1;
        if depth + visited > MAX_PARTS || part.get("patternProperties").is_some() {
            return None;
        }
        listed
            .extend(part["properties"].as_object().into_iter().flatten().map(|(name, _)| (name.clone(), json!(true))));
        waiting.extend(part["allOf"].as_array().into_iter().flatten().chain(referenced(root, part)));
        unions.extend(["anyOf", "oneOf"].into_iter().filter_map(|keyword| part[keyword].as_array()));
    }
    match unions[..] {
        [] => Some(json!({"properties": listed, "additionalProperties": other})),
        // A branch's properties count only where the value meets that branch.
        [branches] => {
            let within = |branch| {
                Some(json!({"allOf": [branch, closed(root, branch, other, listed.clone(), depth + visited)?]}))
            };
            Some(json!({"anyOf": branches.iter().map(within).collect::<Option<Vec<_>>>()?}))
        }
        _ => None,
    }
}

/// The items that must be there come first.
fn contained(_: &Value, schema: &mut Schema) -> Option<Vec<Value>> {
    let Some(item) = schema.get("contains") else { return Some(Vec::new()) };
    let count =
        schema.get("minContains").map_or(Some(1), Value::as_u64).filter(|&count| count <= MAX_CONTAINED)?.max(1);
    Some(vec![json!({"items": vec![item; count as usize], "minItems": count})])
}
