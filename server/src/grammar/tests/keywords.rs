//! The keywords that llguidance lacks.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use super::{COMPILER, EOS, MODEL, accepts, check, compile_schema, encode, random_token};
use crate::grammar::lookaround;
use crate::grammar::matcher::allows;
use crate::grammar::schema::enforceable;

#[test]
fn a_rewritten_pattern_matches_the_same_strings() {
    for (pattern, alphabet) in [
        // Pydantic's decimals.
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", "+-.01"),
        (r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}$|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)", "-.001"),
        // Of the kinds that zod writes.
        (r"^(?!\.)(?!.*\.\.)[a-z.]*[a-z]@[a-z]+$", "aa.@"),
        (r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+D)?(T(?=\d)(\d+H)?)?)$", "PP11WYTH"),
        (r"^(?=.{1,253}\.?$)[a-z]+(?:\.[a-z]+)*\.?$", "a."),
        (r"^(?=.*[a-z])(?=.*\d)(?!.*é).{4,}$", "a1é/"),
        (r"\bab\b", "ab -"),
        (r"^((?!ab).)*$", "ab\n"),
        (r"(?<![a-])b(?<=b)\B", "ab-"),
        (r"a(^b|$)|[](?=]x", "ab](x"),
    ] {
        let regex = |pattern: &str| fancy_regex::Regex::new(pattern).unwrap();
        let rewritten = lookaround::as_several(pattern).unwrap_or_else(|| panic!("{pattern}"));
        let (original, parts) = (regex(pattern), rewritten.iter().map(|it| regex(it)).collect::<Vec<_>>());
        let (alphabet, mut random, mut matches) = (Vec::from_iter(alphabet.chars()), SmallRng::seed_from_u64(1), 0);
        for _ in 0..3000 {
            let text: String = (0..random.random_range(0..9)).map(|_| alphabet.choose(&mut random).unwrap()).collect();
            let is_match = original.is_match(&text).unwrap();
            assert_eq!(parts.iter().all(|part| part.is_match(&text).unwrap()), is_match, "{text:?} in {pattern}");
            matches += usize::from(is_match);
        }
        assert!(matches > 0 && compile_schema(&json!({"type": "string", "pattern": pattern})).is_ok(), "{pattern}");
    }
}

#[test]
fn a_pattern_that_cannot_be_rewritten_is_refused_by_name_or_else_skipped() {
    for pattern in [r"(a)\1", "(?<=ab)c", "^(?!.{20}a).*(?=b{999999999})", "(", r"\p{Unknown}"] {
        let schema = json!({"type": "string", "pattern": pattern});
        assert!(accepts(&schema, "\"\"").is_err_and(|why| why.contains("a pattern cannot")), "{pattern}");
        let lenient = Value::from(enforceable(schema.as_object().unwrap(), false));
        assert!(COMPILER.compile(&format!("start: %json {lenient}")).is_ok(), "{pattern}");
    }
}

fn object(more: Value) -> Value {
    let mut schema = json!({"type": "object", "properties": {"a": {}, "b": {}}});
    schema.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    schema
}

#[test]
fn not_and_conditions_hold() {
    let (a, b, both) = (r#"{"a":1}"#, r#"{"b":1}"#, r#"{"a":1,"b":1}"#);
    check(object(json!({"not": {"required": ["a", "b"]}})), &["{}", a, b], &[both, r#"{"b":1,"a":1}"#]);
    check(object(json!({"not": {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}})), &["{}"], &[a, b]);
    check(object(json!({"properties": {"a": {"not": {}}}})), &[b], &[a]);
    check(
        json!({"not": {"enum": ["x", 1, 3, true]}}),
        &["\"y\"", "2", "0.5", "false", "null"],
        &["\"x\"", "1", "3.0", "true"],
    );
    check(json!({"not": {"type": ["integer", "string"]}}), &["[]"], &["1", "1.0", "\"\""]);
    check(json!({"type": "string", "not": {"pattern": "^a|z$"}}), &["\"za\"", "\"\""], &["\"ab\"", "\"bz\""]);
    let (when, then) = (json!({"properties": {"a": {"const": 1}}, "required": ["a"]}), json!({"required": ["b"]}));
    let conditional = object(json!({"if": when, "then": then, "else": {"properties": {"b": false}}}));
    check(conditional, &["{}", both, r#"{"a":2}"#], &[a, b, r#"{"a":2,"b":1}"#]);
    assert!(accepts(&json!({"not": {"multipleOf": 2}}), "1").is_err_and(|why| why.contains("\"not\"")));
}

#[test]
fn dependencies_hold() {
    for keywords in [
        json!({"dependencies": {"b": ["a"]}}),
        json!({"dependentRequired": {"b": ["a"]}}),
        json!({"dependentSchemas": {"b": {"required": ["a"]}}}),
    ] {
        check(object(keywords), &["{}", r#"{"a":1}"#, r#"{"a":1,"b":1}"#], &[r#"{"b":1}"#]);
    }
}

#[test]
fn the_names_of_a_map_are_held_to_their_schema() {
    let map = |names| {
        let definitions = json!({"Name": {"enum": ["ab", "cd"], "title": "Name", "type": "string"}});
        json!({"$defs": definitions, "type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}})
    };
    let (allowed, barred) = ([r#"{"ab":1}"#, r#"{"ab":1,"cd":2}"#], [r#"{"ab":"x"}"#, r#"{"xyz":1}"#]);
    check(map(json!({"type": "string"})), &allowed, &barred[..1]);
    for names in
        [json!({"$ref": "#/$defs/Name"}), json!({"maxLength": 2}), json!({"minLength": 1, "pattern": "^[^x]*$"})]
    {
        check(map(names), &allowed, &barred);
    }
    check(map(json!({"format": "uuid"})), &[r#"{"01234567-89ab-cdef-0123-456789abcdef":1}"#], &allowed);
    let both =
        json!({"type": "object", "patternProperties": {"^a": {"type": "integer"}}, "propertyNames": {"maxLength": 2}});
    check(both, &allowed[..1], &[barred[0], r#"{"abc":1}"#]);
    check(object(json!({"propertyNames": {"pattern": "^a"}})), &[r#"{"a":1}"#], &[r#"{"b":1}"#]);
}

#[test]
fn unevaluated_properties_contained_items_and_annotations_are_taken() {
    let branches = json!([{"properties": {"c": {}}, "required": ["c"]}, {"properties": {"d": {}}, "required": ["d"]}]);
    let schema = json!({"allOf": [object(json!({}))], "oneOf": branches, "unevaluatedProperties": false});
    check(schema, &[r#"{"a":1,"c":1}"#, r#"{"d":1}"#], &[r#"{"c":1,"e":1}"#, r#"{"c":1,"d":1}"#]);
    check(json!({"type": "array", "contains": {"const": 1}, "minContains": 2}), &["[1,1,2]"], &["[1,2]", "[]"]);
    check(json!({"type": "string", "contentSchema": {"type": "array"}, "deprecated": true}), &["\"\""], &[]);
}

fn holding_set(items: &Value, least: usize) -> Value {
    let set = json!({"type": "array", "items": items, "uniqueItems": true, "minItems": least, "maxItems": 6});
    let list = json!({"type": "array", "items": {"const": 0}, "minItems": 2, "maxItems": 2});
    let properties = json!({"set": {"anyOf": [set, {"type": "null"}]}, "list": list});
    json!({"type": "object", "properties": properties, "required": ["set", "list"], "additionalProperties": false})
}

#[test]
fn random_answers_repeat_no_item_of_a_set_and_meet_no_dead_end() {
    let flag = json!({"type": "object", "properties": {"a": {"type": "boolean"}}, "additionalProperties": false});
    let digit = json!({"type": "integer", "minimum": 0, "maximum": 3});
    let word = json!({"type": "string", "pattern": "^[a,\\]\"]{0,2}$"});
    for items in [json!({"enum": ["a", "ab", null, 1, 12]}), flag, digit, word] {
        let (start, mut longest) = (compile_schema(&holding_set(&items, 3)).unwrap(), 0);
        for seed in 0..20 {
            let (mut matcher, mut random, mut text) = (start.clone(), SmallRng::seed_from_u64(seed), Vec::new());
            while !allows(matcher.allowed(), EOS) {
                let token = random_token(matcher.allowed(), &mut random);
                text.extend(MODEL.vocabulary.bytes(token));
                matcher.advance(&[token]).unwrap_or_else(|why| panic!("{why}: {}", String::from_utf8_lossy(&text)));
            }
            let answer: Value = serde_json::from_slice(&text).unwrap();
            let set = answer["set"].as_array().map_or(&[][..], Vec::as_slice);
            assert!((0..set.len()).all(|at| !set[..at].contains(&set[at])), "{answer}");
            longest = longest.max(set.len());
        }
        assert!(longest >= 3, "{items}");
    }
}

#[test]
fn a_set_bars_only_what_would_repeat() {
    let can_write = |items: Value, text: &str, next: &str| {
        let mut matcher = compile_schema(&holding_set(&items, 0)).unwrap();
        matcher.advance(&encode(text)).unwrap();
        allows(matcher.allowed(), encode(next)[0])
    };
    for (next, expected) in [("\"", false), ("\",", false), ("s", true)] {
        assert_eq!(can_write(json!({"type": "string"}), r#"{"set": ["b", "a", "a"#, next), expected, "{next}");
    }
    for (next, expected) in [("]", false), (" ", false), ("1", true)] {
        assert_eq!(can_write(json!({"type": "number"}), r#"{"set": [1, 1.0"#, next), expected, "{next}");
    }
    // No exponent makes a zero differ.
    for (next, expected) in [("e", false), ("0", true), ("1", true)] {
        assert_eq!(can_write(json!({"type": "number"}), r#"{"set": [0, 0.0"#, next), expected, "{next}");
    }
    let mut matcher = compile_schema(&holding_set(&json!({"type": "boolean"}), 3)).unwrap();
    matcher.advance(&encode(r#"{"set": [true, false"#)).unwrap();
    // Only white space is left, and that has a limit.
    let mut random = SmallRng::seed_from_u64(0);
    let why = (0..100).find_map(|_| matcher.advance(&[random_token(matcher.allowed(), &mut random)]).err());
    assert!(why.unwrap().contains("uniqueItems"));
}
