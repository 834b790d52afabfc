//! The histories that clients send, and the templates and formats that a model is given.

use serde_json::{Value, json};

use super::families::{self, QWEN_XML, request};
use super::{Speaker, offering, with};
use crate::check_parsers;

/// It has every demand that some published template makes.
const FUSSY: &str = "{{ tools | length if tools }}{% set ns = namespace(turns=0, called=false) %}{% for m in messages %}\
    {% if m.role == 'system' %}{{ raise_exception('late') if not loop.first }}\
    {% elif m.role == 'tool' %}{{ raise_exception('stray') if not ns.called or m.tool_call_id | length != 9 }}{{ '' + m.name }}\
    {% elif m.tool_calls %}{{ raise_exception('id') if m.tool_calls[0].id | length != 9 }}\
    {% for key, value in m.tool_calls[0].function.arguments | items %}{{ key }}={{ value }}{% endfor %}\
    {% elif m.role == 'assistant' and not m.content %}{{ raise_exception('empty') }}\
    {% else %}{{ raise_exception('alternate') if (m.role == 'user') != (ns.turns % 2 == 0) }}{% set ns.turns = ns.turns + 1 %}\
    {% endif %}{% set ns.called = m.role == 'tool' or m.tool_calls is defined %}[{{ m.role }}:{{ m.content }}]{% endfor %}\
    {{ raise_exception('no user') if ns.turns == 0 }}";
const DUMP: &str = "{{ tools | length if tools }}{{ messages | tojson }}";

/// Histories as agents' clients write them. Each text that begins with `#` must reach the prompt.
pub fn all() -> Vec<Value> {
    let say = |role: &str, text: &str| json!({"role": role, "content": text});
    let call = |id: &str, arguments: Value| json!({"id": id, "function": {"name": "f", "arguments": arguments}});
    let calls = |calls: Value| json!({"role": "assistant", "content": null, "refusal": null, "tool_calls": calls});
    let result = |id: &str, text: &str| json!({"role": "tool", "tool_call_id": id, "content": text});
    let (user, again, answer) = (say("user", "#ask"), say("user", "#again"), say("assistant", "#answer"));
    let (first, second) =
        (call("call_0123456789abcdef", json!(r##"{"a": "#one"}"##)), call("toolu_2", json!({"a": "#two"})));
    let (one, two) = (result("call_0123456789abcdef", "#first"), result("toolu_2", "#second"));
    let with_arguments = |arguments| json!([user, calls(json!([call("toolu_2", arguments)])), two]);
    vec![
        json!([say("system", "#rules"), say("developer", "#more"), user, again]),
        json!([say("system", "#rules"), user, answer, say("system", "#reminder"), again]),
        json!([say("system", "#rules")]),
        json!([answer, user]),
        json!([user, {"role": "assistant", "content": null, "reasoning_content": "Cut", "tool_calls": []}, again]),
        json!([user, answer, say("assistant", "#further"), again]),
        json!([user, calls(json!([first, second])), two, one]),
        json!([user, calls(json!([first])), one, again]),
        json!([user, calls(json!([first])), again]),
        json!([user, say("assistant", "#aside"), calls(json!([first])), one, say("assistant", "#done"), again]),
        json!([user, one, again]),
        json!([user, {"role": "assistant", "function_call": first["function"]}, {"role": "function", "name": "f", "content": "#first"}]),
        json!([user, {"role": "assistant", "content": [{"type": "refusal", "refusal": "#no"}]}, again]),
        with_arguments(json!(r##"{"a": "#cut"##)),
        with_arguments(json!("")),
        with_arguments(json!(null)),
    ]
}

/// Some models never write text before a call, and their templates have no place for any.
fn shows_text_beside_calls(speaker: &Speaker) -> bool {
    let call = json!({"id": "123456789", "function": {"name": "f", "arguments": "{}"}});
    let messages = json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "#aside", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "123456789", "content": "3"},
    ]);
    speaker.prompt(&with(&request(), "messages", messages)).unwrap().contains("#aside")
}

/// Why `speaker` cannot take `messages` whole, if it cannot.
pub fn fault(speaker: &Speaker, messages: &Value, shows_calls: bool) -> Option<String> {
    let prompt = match speaker.prompt(&with(&request(), "messages", messages.clone())) {
        Ok(prompt) => prompt,
        Err(why) => return Some(format!("{why}: {messages}")),
    };
    let sent = messages.to_string();
    let mut texts = sent.split('#').skip(1).filter_map(|rest| rest.split(|it: char| !it.is_alphabetic()).next());
    let is_needed = |text: &str| match text {
        "one" | "two" | "cut" => shows_calls,
        "aside" => shows_text_beside_calls(speaker),
        _ => true,
    };
    let lost = texts.find(|text| is_needed(text) && !prompt.contains(&format!("#{text}")));
    lost.map(|text| format!("#{text} is lost: {messages}"))
}

#[test]
fn every_history_is_made_fit_for_a_template_that_demands_much() {
    let no_system = FUSSY.replace("if not loop.first", "");
    for speaker in [FUSSY, &no_system].map(|template| Speaker::new(template, &[])) {
        all().iter().for_each(|messages| assert_eq!(fault(&speaker, messages, true), None));
    }
    let prompt = |index: usize| Speaker::new(FUSSY, &[]).prompt(&json!({"messages": all()[index]})).unwrap();
    assert_eq!(prompt(0), "[system:#rules\n\n#more][user:#ask\n\n#again]");
    assert_eq!(prompt(1), "[system:#rules][user:#ask][assistant:#answer][user:#reminder\n\n#again]");
    assert_eq!(prompt(6), "[user:#ask]a=#one[assistant:]f[tool:#first]a=#two[assistant:]f[tool:#second]");
}

#[test]
fn a_template_that_takes_a_history_gets_its_messages_as_they_are() {
    let (speaker, count) = (Speaker::new(DUMP, &[]), |messages: &Value| messages.as_array().unwrap().len());
    for messages in all() {
        let rendered: Value = serde_json::from_str(&speaker.prompt(&json!({"messages": messages})).unwrap()).unwrap();
        assert_eq!(count(&rendered), count(&messages));
    }
}

#[test]
fn reasoning_is_taken_back_in_each_clients_shape() {
    let speaker = Speaker::new("{{ messages[0].reasoning_content }}|{{ messages[0].content }}", &[]);
    let parts = |part: Value| json!({"content": [part, {"type": "redacted_thinking"}, "Y", {"type": "output_text", "text": "es"}]});
    for message in [
        json!({"reasoning": "Hm.", "content": "Yes"}),
        json!({"reasoning": "Hm.", "refusal": "Yes"}),
        parts(json!({"type": "thinking", "thinking": "Hm."})),
        parts(json!({"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]})),
        parts(json!({"type": "reasoning", "text": "Hm."})),
    ] {
        assert_eq!(speaker.prompt(&json!({"messages": [with(&message, "role", "assistant")]})).unwrap(), "Hm.|Yes");
    }
}

#[test]
fn a_chat_that_offers_tools_gets_the_template_for_tool_use() {
    let tool_use = "<tool_call>{{ tools | length }}";
    let speaker = Speaker::with_card("plain", &[], |card| card.tool_use_template = Some(tool_use.into()));
    assert_eq!(speaker.prompt(&request()).unwrap(), "<tool_call>2");
    assert_eq!(speaker.prompt(&with(&request(), "tool_choice", "none")).unwrap(), "plain");
    assert_eq!(speaker.read(&request(), r#"<tool_call>{"name": "f_all"}</tool_call>"#)[2], json!([["f_all", {}]]));
}

fn with_parsers(template: &str, tools: &str, reasoning: &str) -> Speaker {
    Speaker::with_card(template, &[], |card| {
        (card.tool_call_parser, card.reasoning_parser) = (Some(tools.into()), Some(reasoning.into()));
    })
}

#[test]
fn named_parsers_win_over_the_template() {
    let (hermes, expected) = ("{# <tool_call> <think> #}{{ tools }}", QWEN_XML.expected_calls());
    let speaker = with_parsers(hermes, "qwen3-coder", "mistral");
    assert_eq!(
        speaker.read(&request(), &format!("[THINK]Hm.[/THINK]{}", QWEN_XML.calls)),
        json!(["Hm.", "", expected])
    );
    assert_eq!(with_parsers(hermes, "auto", "none").read(&request(), "<think>a</think>")[1], "<think>a</think>");
    let harmony = families::HARMONY;
    assert_eq!(with_parsers(hermes, "auto", "gpt-oss").read(&request(), harmony.calls)[2], harmony.expected_calls());

    // A template that has no tools.
    let plain = "{% for m in messages %}{{ m.content }}{% endfor %}";
    let prompt = with_parsers(plain, "hermes", "auto").prompt(&with(&request(), "messages", all()[7].clone())).unwrap();
    assert!(prompt.contains("<tool_call>\n{\"name\": \"function_name\""), "{prompt}");
    assert!(
        prompt.contains("<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"#one\"}}\n</tool_call>"),
        "{prompt}"
    );
    let refusal = with_parsers(plain, "glm45", "auto").prompt(&request()).unwrap_err();
    assert!(refusal.to_string().contains("--tool-call-parser"), "{refusal}");

    for (tools, reasoning, cause) in [
        ("pythonic", "auto", "hermes, qwen3_coder"),
        ("auto", "x", "--reasoning-parser"),
        ("hermes", "gpt-oss", "both"),
    ] {
        assert!(check_parsers(&with_parsers(plain, tools, reasoning).model.card).unwrap_err().contains(cause));
    }
}

#[test]
fn allowed_tools_limit_the_calls_and_not_the_prompt() {
    let (speaker, body) = (Speaker::new("{# <tool_call> #}{{ tools }}", &[]), offering(json!({})));
    let limited = |mode: &str, name: &str| {
        let tools = json!({"mode": mode, "tools": [{"type": "function", "function": {"name": name}}]});
        with(&body, "tool_choice", json!({"type": "allowed_tools", "allowed_tools": tools}))
    };
    let call = |name: &str| format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {{}}}}\n</tool_call>");
    for mode in ["auto", "required"] {
        let body_with_f = limited(mode, "f");
        assert_eq!(speaker.prompt(&body_with_f), speaker.prompt(&body));
        assert!(speaker.allows(&body_with_f, &call("f")) && !speaker.allows(&body_with_f, &call("f_all")));
        assert_eq!(speaker.allows(&body_with_f, "No call."), mode == "auto");
    }
    assert!(speaker.prompt(&limited("auto", "g")).unwrap_err().to_string().contains("\"g\""));
}

#[test]
fn indent_is_jinjas() {
    for (expression, expected) in [
        (r"'{\n' | indent(4, first=true)", "    {\n"),
        (r"'a\n\nb\r\nc' | indent", "a\n\n    b\n    c"),
        (r"'a\n\nb\n' | indent('> ', true, true)", "> a\n> \n> b\n> "),
        ("'' | indent(width=2, first=true)", "  "),
    ] {
        let speaker = Speaker::new(&format!("{{{{ {expression} }}}}"), &[]);
        assert_eq!(speaker.prompt(&with(&request(), "tool_choice", "none")).unwrap(), expected);
    }
}
