//! What a grammar lets each family write.

use baton_request::TokenId;
use serde_json::{Value, json};

use super::families::{self, BARE, GEMMA4, GLM47, HARMONY, QWEN_XML, request};
use super::{EOS, Speaker, offering, parts, with};
use crate::grammar::allows;

#[test]
fn a_forced_call_is_in_the_familys_own_format() {
    for family in families::all() {
        let (speaker, required) = (family.speaker(), with(&request(), "tool_choice", "required"));
        let mut strict = request();
        strict["tools"][0]["function"]["strict"] = json!(true);
        let either = with(&request(), "response_format", json!({"type": "json_object"}));
        for body in [&required, &strict, &either] {
            assert!(speaker.allows(body, family.calls), "{body} {}", family.calls);
            assert!(speaker.allows(body, &[family.reasoning, family.calls].concat()), "{body} {}", family.calls);
            assert!(!speaker.allows(body, &family.calls.replace('7', "x")), "{body} {}", family.calls);
        }
        let lead = if family.calls == HARMONY.calls { "<|channel|>final<|message|>" } else { "" };
        let [prose, object] = ["No.", "{}"].map(|content| [family.reasoning, lead, content].concat());
        assert!(speaker.allows(&strict, &prose) && speaker.allows(&either, &object), "{prose}");
        assert!(!speaker.allows(&required, &prose) && !speaker.allows(&either, &prose), "{prose}");
        let named = with(&request(), "tool_choice", json!({"function": {"name": "f_all"}}));
        assert!(!speaker.allows(&named, family.calls));
    }
}

/// A random answer that the grammar of `body` allows. It favours punctuation and markers, which end values or nearly do.
fn wander(speaker: &Speaker, body: &Value, seed: u64) -> Option<Value> {
    let (prompt, compiler) = (speaker.ask(body).unwrap(), speaker.compiler());
    let lark = &prompt.request.grammar.as_ref().unwrap().lark;
    let mut matcher = compiler.compile(lark).unwrap_or_else(|why| panic!("{why}\n{lark}"));
    let (mut random, mut tokens) = (blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof(), Vec::new());
    let mut below = |count: usize| {
        let mut bytes = [0; 2];
        random.fill(&mut bytes);
        usize::from(u16::from_le_bytes(bytes)) % count
    };
    let endings = ["\n</parameter>\n", "</arg_value>", "</｜DSML｜parameter>", "<|\"|>", "null", "true", "12"];
    let endings = endings.map(|text| speaker.model.encode(text, false).unwrap());
    let mut planned: Vec<TokenId> = Vec::new();
    while tokens.len() < 1500 {
        let advanced = matcher.advance(&tokens[tokens.len().saturating_sub(1)..]);
        advanced.unwrap_or_else(|why| panic!("{why} after {}", speaker.text(&tokens)));
        let is_allowed = |id: &TokenId| allows(matcher.allowed(), *id);
        if is_allowed(&EOS) {
            return Some(parts(&speaker.hear(&prompt, &tokens)));
        }
        if planned.is_empty() && below(2) == 0 {
            planned = endings[below(endings.len())].iter().rev().copied().collect();
        }
        let allowed: Vec<TokenId> = (0..speaker.model.card.vocab_size).filter(is_allowed).collect();
        let is_mark =
            |id: &TokenId| speaker.model.vocabulary.text(*id).contains(['<', '"', '\n', '{', '}', '[', ']', ',']);
        let marks: Vec<TokenId> = allowed.iter().copied().filter(is_mark).collect();
        let pool = if marks.is_empty() || below(3) == 0 { allowed } else { marks };
        let next = planned.pop().filter(is_allowed);
        if next.is_none() {
            planned.clear();
        }
        tokens.push(next.unwrap_or_else(|| pool[below(pool.len())]));
    }
    None
}

#[test]
fn any_forced_call_meets_its_schema() {
    let node = json!({
        "type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "tag": {"type": "string"}},
        "required": ["tag"], "additionalProperties": false,
    });
    fn is_node(value: &Value) -> bool {
        value["tag"].is_string() && value.get("next").is_none_or(is_node)
    }
    type Check = fn(&Value) -> bool;
    let cases: [(&str, Value, Check); 9] = [
        ("text", json!({"type": "string"}), Value::is_string),
        ("short", json!({"type": "string", "minLength": 2, "maxLength": 3}), |it| {
            (2..=3).contains(&it.as_str().unwrap().chars().count())
        }),
        ("code", json!({"type": "string", "pattern": "^\\d{2}$"}), |it| it.as_str().unwrap().parse::<u8>().is_ok()),
        ("day", json!({"type": "string", "format": "date"}), |it| {
            it.as_str().unwrap().parse::<chrono::NaiveDate>().is_ok()
        }),
        ("unit", json!({"enum": ["1", "1<", 2, null]}), |it| {
            [json!("1"), json!("1<"), json!(2), json!(null)].contains(it)
        }),
        ("either", json!({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 20, "maximum": 30}]}), |it| {
            it.is_string() || (20..=30).contains(&it.as_i64().unwrap())
        }),
        ("list", json!({"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": 2}), |it| {
            it[0].is_string() && it.get(2).is_none()
        }),
        ("node", json!({"$ref": "#/$defs/node"}), is_node),
        ("optional", json!({"type": "boolean"}), |it| it.is_boolean() || it.is_null()),
    ];
    let properties: Value = cases.iter().map(|(name, schema, _)| (*name, schema.clone())).collect();
    let required: Vec<&str> = cases[..8].iter().map(|case| case.0).collect();
    let body = offering(json!({"properties": properties, "required": required, "$defs": {"node": node}}));
    let body = with(&body, "tool_choice", json!({"function": {"name": "f"}}));
    for family in families::all() {
        let speaker = family.speaker();
        let seeds = if BARE.iter().any(|bare| bare.calls == family.calls) { 24 } else { 4 };
        let answers: Vec<Value> = (0..seeds).filter_map(|seed| wander(&speaker, &body, seed)).collect();
        assert!(answers.len() as u64 >= seeds / 4, "{} answers ended for {}", answers.len(), family.calls);
        for answer in answers {
            let (calls, arguments) = (answer[2].as_array().unwrap(), &answer[2][0][1]);
            assert!(answer[1] == "" && calls.len() == 1 && calls[0][0] == "f", "{answer}");
            assert!(required.iter().all(|name| arguments.get(name).is_some()), "{answer}");
            assert!(arguments.as_object().unwrap().keys().all(|name| properties.get(name).is_some()), "{answer}");
            cases.iter().for_each(|(name, _, check)| assert!(check(&arguments[*name]), "{name} in {answer}"));
        }
    }
}

#[test]
fn a_bare_value_is_held_to_its_schema() {
    let speaker = GLM47.speaker();
    let format = |name| json!({"type": "string", "format": name});
    let cases: [(Value, &[&str], &[&str]); 17] = [
        (json!({"type": ["string", "null"]}), &["null", "nul", "null and void", "5", ""], &["None"]),
        (json!({}), &["5", "5 a", "a", "{\"a\": 1}", "true"], &["{a", "True"]),
        (json!({"type": "string", "pattern": "b+"}), &["abba"], &["a"]),
        (json!({"type": "string", "pattern": "^[^/]+$"}), &["a"], &["a/b"]),
        (json!({"type": "string", "maxLength": 256}), &["a <b>"], &[]),
        (json!({"type": ["string", "null"], "maxLength": 100_000}), &["a b>", "null"], &["a <b>"]),
        (json!({"type": "string", "minLength": 20}), &["twenty or more characters"], &["a"]),
        (json!({"$ref": "#/properties/b"}), &["1"], &["a"]),
        (format("date-time"), &["2024-02-29T09:43:59Z"], &["2023-02-29T09:43:59Z", "2024-04-31T09:43:59Z"]),
        (format("time"), &["09:43:59.5+01:00"], &["24:00:00Z"]),
        (format("duration"), &["P1DT2H", "P2W"], &["P", "PT"]),
        (format("email"), &["a.b@c.example"], &["a..b@c"]),
        (format("hostname"), &["a-b.example"], &["-a"]),
        (format("ipv4"), &["1.2.3.255"], &["1.2.3.256"]),
        (format("ipv6"), &["::1", "2001:db8::1"], &[":::"]),
        (format("uuid"), &["123e4567-e89b-12d3-a456-426614174000"], &["123"]),
        (format("uri"), &["https://a.example:8/b?c=%20#d", "urn:a:b"], &["a b", "a"]),
    ];
    let mut wrong = Vec::new();
    for (schema, allowed, barred) in cases {
        let body =
            with(&offering(json!({"properties": {"a": schema, "b": {"type": "integer"}}})), "tool_choice", "required");
        for (texts, expected) in [(allowed, true), (barred, false)] {
            for text in texts {
                let call = format!("<tool_call>f<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>");
                wrong.extend((speaker.allows(&body, &call) != expected).then(|| format!("{text} under {schema}")));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn what_a_format_cannot_enforce_is_refused_by_name() {
    let strings = json!({"oneOf": [{"type": "string"}, {"const": "a"}]});
    let pair = json!({"type": "array", "prefixItems": [{}, {}]});
    for (family, parameters, cause) in [
        (QWEN_XML, json!({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}), "Qwen XML format: its anyOf"),
        (QWEN_XML, json!({"properties": {"a>": {}}}), "the name \"a>\""),
        (GLM47, json!({"properties": {"a": strings}}), "GLM format: its oneOf"),
        (GLM47, json!({"properties": {"a": {"$ref": "#/properties/a"}}}), "its $ref"),
        (GEMMA4, json!({"properties": {"a": pair}}), "Gemma 4 format: its prefixItems"),
    ] {
        let mut body = offering(parameters);
        assert!(family.speaker().ask(&body).is_ok());
        body["tools"][0]["function"]["strict"] = json!(true);
        let refusal = family.speaker().ask(&body).err().unwrap().to_string();
        assert!(refusal.contains("the tool \"f\"") && refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn content_that_has_a_format_may_quote_markers() {
    let body = with(&request(), "response_format", json!({"type": "json_object"}));
    for (family, lead, quoted) in
        [(GLM47, "", "<tool_call>f_all</tool_call>"), (HARMONY, "<|channel|>final<|message|>", "<|end|>")]
    {
        let (speaker, content) = (family.speaker(), json!({"a": quoted}).to_string());
        assert!(speaker.allows(&body, &[lead, &content].concat()));
        assert_eq!(speaker.read(&body, &[lead, &content].concat()), json!(["", content, []]));
    }
}
