//! What a matcher finds by looking ahead.

use baton_request::TokenId;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use super::{EOS, MODEL, VOCAB_SIZE, compile, compile_schema, encode, json_format, random_token};
use crate::grammar::matcher::{Matcher, allows};
use crate::grammar::{Constraints, OutputFormat};
use crate::text::ReasoningMode;

fn cities() -> Value {
    let object = |properties: Value| {
        let required: Vec<&String> = properties.as_object().unwrap().keys().collect();
        json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
    };
    let name = json!({"type": "string", "maxLength": 6});
    let city = object(json!({"name": name, "kind": {"enum": ["port", "plain"]}, "size": {"type": "integer"}}));
    object(json!({"cities": {"type": "array", "items": city}, "note": {"type": "string"}}))
}

/// The text of the draft's proposed tokens, and of its forced ones.
fn draft_after(text: &str, proposed: &[TokenId], draft_len: usize) -> [String; 2] {
    let mut matcher = compile_schema(&cities()).unwrap();
    matcher.advance(&encode(text)).unwrap();
    matcher.look_ahead(proposed, draft_len, || true).unwrap();
    [false, true].map(|is_forced| {
        let tokens = matcher.draft().iter().filter(|token| token.is_forced == is_forced);
        tokens.map(|token| MODEL.vocabulary.text(token.id)).collect()
    })
}

#[test]
fn forced_text_is_spaced_as_the_answer_has_been() {
    for (text, forced) in [
        (r#"{"cities": [{"name": "Oslo""#, r#", "kind": ""#),
        (r#"{"cities":[{"name":"Oslo""#, r#","kind":""#),
        (r#"{"cities": [{"name": "Oslo", "kind": "po"#, r#"rt", "size":"#),
        ("{\n  \"cities\": [\n    {\n      \"name\": \"Oslo\",\n ", "     \"kind\": \""),
        ("{\n  \"cities\": [\n    {", "\n      \"name\": \""),
        ("{\n\t\"cities\": [\n\t\t{", "\n\t\t\t\"name\": \""),
        ("{\n    \"cities\": [],\n    \"note\": \"\"", "\n}"),
        (r#"{"cities": [{"name": "Os"#, ""),
        (r#"{"cities": [], "note": ""}"#, ""),
    ] {
        let [_, drafted] = draft_after(text, &[], 32);
        // Both kinds begin with the same letter.
        assert_eq!(drafted.trim_end_matches('p'), forced, "after {text}");
    }
}

#[test]
fn a_draft_follows_what_is_proposed_while_it_may_and_then_what_is_forced() {
    let (text, proposed) = (r#"{"cities": [], "#, encode(r#""no"#));
    assert_eq!(draft_after(text, &[proposed, vec![VOCAB_SIZE], encode("te")].concat(), 32), [r#""no"#, r#"te": ""#]);
    let text = r#"{"cities": [], "note": "a"#;
    assert_eq!(draft_after(text, &[encode("b\"}"), vec![EOS]].concat(), 32), ["b\"}", ""]);
    assert_eq!(draft_after(text, &encode("123"), 2), ["12", ""]);
}

#[test]
fn a_draft_ends_when_its_time_is_up() {
    let (mut matcher, mut time) = (compile_schema(&cities()).unwrap(), 0..3);
    matcher.look_ahead(&[], 32, || time.next().is_some()).unwrap();
    assert_eq!(matcher.draft().len(), 3);
}

#[test]
fn drafts_and_earlier_answers_change_no_mask() {
    let regex = ("regex", OutputFormat::Regex(r"(Dear [A-Z][a-z]{1,3}, é{2}( [a-z]{1,2}){1,3}\. ){3}".into()));
    let (schema, any, thinks) = (json_format(&cities()), json_format(&json!({})), ReasoningMode::of("<think>"));
    let set = json!({"type": "array", "items": {"enum": ["ab", "ac", 1, 12]}, "uniqueItems": true});
    let set = json_format(&json!({"properties": {"set": set}, "required": ["set"], "additionalProperties": false}));
    let never = ReasoningMode::Never;
    for (format, thinking, lead) in [
        (&schema, never, ""),
        (&any, never, "[{\"a\""),
        (&regex, never, ""),
        (&set, never, "{"),
        (&schema, thinks, "<think>So</think>"),
    ] {
        let constraints = Constraints { format: Some(format), thinking, tools: None };
        // Every seed's matcher shares this one's lexer.
        let (start, mut drafted) = (compile(&constraints).unwrap(), [0; 2]);
        for seed in 0..12 {
            let (mut plain, mut ahead) = (compile(&constraints).unwrap(), start.clone());
            let (mut random, mut tokens) = (SmallRng::seed_from_u64(seed), encode(lead));
            // The first draft may have the end of the lead.
            let mut proposed = tokens.split_off(tokens.len().saturating_sub(seed as usize % 3));
            while !tokens.contains(&EOS) && plain.position() < 120 {
                tokens.iter().for_each(|&token| plain.advance(&[token]).unwrap());
                ahead.advance(&tokens).unwrap();
                assert_eq!(ahead.allowed(), plain.allowed(), "seed {seed}");
                proposed.extend(walk(&plain, random.random_range(0..5), &mut random));
                ahead.look_ahead(&std::mem::take(&mut proposed), random.random_range(0..9), || true).unwrap();
                let mut further = plain.clone();
                for token in ahead.draft() {
                    assert!(token.id != EOS && allows(further.allowed(), token.id), "seed {seed}");
                    further.advance(&[token.id]).unwrap();
                    assert_eq!(&token.allowed, further.allowed(), "seed {seed}");
                    drafted[usize::from(token.is_forced)] += 1;
                }
                let accepted = &ahead.draft()[..random.random_range(0..=ahead.draft().len())];
                let mask = accepted.last().map_or(ahead.allowed(), |last| &last.allowed);
                let next = random.random_bool(0.8).then(|| random_token(mask, &mut random));
                tokens = accepted.iter().map(|token| token.id).chain(next).collect();
            }
        }
        assert!(drafted[0] > 20 && drafted[1] > 0 && start.is_light(), "{drafted:?}");
    }
}

fn walk(from: &Matcher, count: usize, random: &mut SmallRng) -> Vec<TokenId> {
    let (mut matcher, mut tokens) = (from.clone(), Vec::new());
    while tokens.len() < count && !tokens.contains(&EOS) {
        matcher.advance(&tokens[tokens.len().saturating_sub(1)..]).unwrap();
        tokens.push(random_token(matcher.allowed(), random));
    }
    tokens
}
