//! Which whole answers a schema's grammar allows.

use serde_json::{Value, json};

use super::{COMPILER, accepts, check};
use crate::grammar::schema::enforceable;

#[test]
fn branches_that_cannot_overlap_lose_nothing() {
    check(
        json!({"oneOf": [{"type": "string"}, {"type": "integer"}, {"const": null}]}),
        &["\"a\"", "1", "null"],
        &["1.5"],
    );
    check(
        json!({"type": "string", "oneOf": [{"pattern": "^a"}, {"pattern": "^b"}]}),
        &["\"ab\"", "\"ba\""],
        &["\"c\""],
    );
    check(
        json!({"type": "string", "oneOf": [{"format": "ipv4"}, {"format": "ipv6"}]}),
        &["\"1.2.3.4\"", "\"::\""],
        &[],
    );
    check(json!({"type": "integer", "oneOf": [{"maximum": 3}, {"minimum": 4}]}), &["3", "4"], &[]);
    let pair = |tag| json!({"type": "array", "prefixItems": [{}, {"const": tag}], "minItems": 2});
    check(json!({"oneOf": [pair(1), pair(2)]}), &["[0,1]", "[0,2,\"a\"]"], &["[0,3]"]);
}

#[test]
fn a_long_union_loses_only_the_tags_that_it_repeats() {
    let tags = || (0..1000).chain([7]).map(|tag| json!({"const": format!("t{tag}"), "title": "A tag"}));
    check(json!({"oneOf": tags().collect::<Value>()}), &["\"t0\"", "\"t999\""], &["\"t7\""]);
    // Without a type, a tag does not keep other values from meeting both.
    let tagged = |tag| json!({"properties": {"tag": tag}, "required": ["tag"]});
    let (allowed, branches) = ([r#"{"tag":"t1"}"#], |count| tags().take(count).map(tagged).collect::<Value>());
    check(json!({"type": "object", "oneOf": branches(100)}), &allowed, &["{}"]);
    check(json!({"oneOf": branches(2)}), &allowed, &["1"]);
}

#[test]
fn a_value_that_two_branches_allow_is_barred() {
    let properties = json!({"radius": {"type": "number"}, "side": {"type": "number"}});
    let either = json!([{"required": ["radius"]}, {"required": ["side"]}]);
    let (one, both) = ([r#"{"radius":1}"#, r#"{"side":1}"#], r#"{"radius":1,"side":1}"#);
    check(json!({"type": "object", "properties": properties, "oneOf": either}), &one, &[both, "{}"]);
    // Anything but an object meets both.
    check(json!({"oneOf": either}), &one, &[both, r#"{"side":1,"radius":1}"#, "1", "null"]);
    check(json!({"oneOf": [{"enum": [1, 2]}, {"enum": [2.0, 3]}]}), &["1", "3"], &["2", "2.0"]);
    check(json!({"oneOf": [{"type": "boolean"}, {"const": true}]}), &["false"], &["true"]);
    check(json!({"type": "integer", "oneOf": [{"maximum": 5}, {"minimum": 3}]}), &["2", "6"], &["3", "5"]);
    check(json!({"type": "string", "oneOf": [{"maxLength": 2}, {"minLength": 2}]}), &["\"a\"", "\"abc\""], &["\"ab\""]);
    let words = ["\"\"", "\"a\"", "\"ab.c\"", "\"abc\"", "\"x\""];
    check(json!({"oneOf": [{"enum": ["ab", "ab."]}, {"type": "string"}]}), &words, &["\"ab\"", "\"ab.\""]);
    let list = |kind| json!({"type": "array", "items": {"type": kind}});
    check(json!({"oneOf": [list("string"), list("integer")]}), &["[\"a\"]", "[1,2]"], &["[]"]);
    let closed = |name: &str| json!({"type": "object", "properties": {name: {}}, "additionalProperties": false});
    check(json!({"oneOf": [closed("a"), closed("b")]}), &[r#"{"a":1}"#, r#"{"b":1}"#], &["{}"]);
    let union = json!({"anyOf": [{"required": ["b"]}, {"required": ["c"]}]});
    let schema = json!({"type": "object", "oneOf": [{"required": ["a"]}, union]});
    check(schema, &[r#"{"a":1}"#, r#"{"c":1}"#], &[r#"{"a":1,"c":1}"#, r#"{"b":1,"a":1}"#]);
}

#[test]
fn a_recursive_union_works_whether_or_not_its_tag_is_required() {
    for required in [json!(["kind"]), json!([])] {
        let branches = json!([{"$ref": "#/$defs/Leaf"}, {"$ref": "#/$defs/Tree%3CT%3E"}]);
        let union = json!({"discriminator": {"propertyName": "kind"}, "oneOf": branches});
        let node = |properties: Value| json!({"type": "object", "properties": properties, "required": required});
        let tree = node(json!({"kind": {"const": "tree"}, "child": union}));
        let definitions = json!({"Leaf": node(json!({"kind": {"const": "leaf"}})), "Tree<T>": tree});
        let schema = json!({"$defs": definitions, "$ref": "#/$defs/Tree%3CT%3E"});
        let deep = |last| format!(r#"{{"kind":"tree","child":{{"kind":"tree","child":{last}}}}}"#);
        check(schema, &[&deep(r#"{"kind":"leaf"}"#)], &[&deep("{}")]);
    }
}

#[test]
fn references_are_followed_as_the_draft_says() {
    let inner =
        json!({"$id": "inner", "$defs": {"a": {"enum": [1, 2]}}, "oneOf": [{"$ref": "#/$defs/a"}, {"const": 2}]});
    check(json!({"$defs": {"a": {"const": 7}}, "allOf": [inner]}), &["1"], &["2", "7"]);
    let branches = json!([{"$ref": "#/definitions/a", "maximum": 1}, {"enum": [2, 3]}]);
    let schema = json!({"$schema": "http://json-schema.org/draft-07/schema#", "definitions": {"a": {"enum": [1, 2]}}, "oneOf": branches});
    check(schema, &["1", "3"], &["2"]);
}

#[test]
fn an_overlap_that_cannot_be_narrowed_is_refused_unless_the_answer_can_do_without_it() {
    let same = json!({"oneOf": [{"type": "integer"}, {"type": "number"}]});
    let holder = |required: Value| json!({"type": "object", "properties": {"a": same}, "required": required});
    assert!(accepts(&holder(json!(["a"])), "{}").is_err_and(|why| why.contains("oneOf at \"#/properties/a\" overlap")));
    check(holder(json!([])), &["{}"], &[r#"{"a":1}"#]);
    // A tool that is not strict has what cannot be enforced skipped.
    let lenient = enforceable(same.as_object().unwrap(), false);
    let lark = format!("start: %json {}", json!({"x-guidance": {"coerce_one_of": true}, "allOf": [lenient]}));
    assert!(COMPILER.compile(&lark).is_ok());
}

#[test]
fn an_escaped_name_cannot_replace_a_listed_property() {
    let schema = json!({"type": "object", "properties": {"a": {"type": "integer"}}});
    check(schema, &[r#"{"a":1,"é\n":"x"}"#], &[r#"{"a":1,"\u0061":"x"}"#]);
    check(json!({"const": "\u{1b}"}), &[r#""\u001b""#], &[]);
}

#[test]
fn dates_and_times_exist() {
    let format = |name| json!({"type": "string", "format": name});
    let (real, unreal) = (["\"2024-02-29\"", "\"2000-02-29\"", "\"1999-12-31\""], ["\"2023-02-29\"", "\"1900-02-29\""]);
    check(format("date"), &real, &[unreal[0], unreal[1], "\"0000-01-01\""]);
    check(format("time"), &["\"09:43:59.5+01:00\""], &["\"09:43:60Z\""]);
    check(
        format("date-time"),
        &["\"2024-02-29T09:43:59Z\""],
        &["\"2023-02-29T09:43:59Z\"", "\"2024-01-01T09:43:60Z\""],
    );
    check(format("hostname"), &["\"a.example\""], &[&format!("\"{}a\"", "a.".repeat(127))]);
}

#[test]
fn a_count_of_properties_that_repeated_names_could_meet_is_refused() {
    check(json!({"type": "object", "minProperties": 1}), &[r#"{"a":1}"#], &["{}"]);
    assert!(
        accepts(&json!({"type": "object", "minProperties": 2}), "{}").is_err_and(|why| why.contains("minProperties"))
    );
}
