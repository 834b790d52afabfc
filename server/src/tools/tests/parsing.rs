//! What is made of an answer that no grammar constrains.

use serde_json::json;

use super::families::{self, DEEPSEEK_V3, DEEPSEEK_V31, GEMMA4, GLM47, GRANITE, HARMONY, KIMI, QWEN_XML, request};
use super::{Speaker, offering, parts, with};

#[test]
fn each_familys_calls_are_read_with_reasoning_and_without() {
    for family in families::all() {
        let (speaker, calls) = (family.speaker(), family.expected_calls());
        assert_eq!(speaker.read(&request(), family.calls), json!(["", "", calls]));
        assert_eq!(speaker.read(&request(), &[family.reasoning, family.calls].concat()), json!(["Hm.", "", calls]));
        if family.calls != HARMONY.calls {
            let text = format!("Wait.\n\n{}\nDone.", family.calls);
            assert_eq!(speaker.read(&request(), &text), json!(["", "Wait.Done.", calls]));
        }
    }
}

#[test]
fn an_answer_that_ends_anywhere_is_read_alike_whole_and_streamed() {
    for family in families::all() {
        let (speaker, text) = (family.speaker(), [family.reasoning, family.calls].concat());
        for (end, _) in text.char_indices().skip(1).step_by(3) {
            speaker.read(&request(), &text[..end]);
        }
    }
}

#[test]
fn calls_of_tools_that_were_not_offered_stay_content() {
    let mut other = request();
    other["tools"] = json!([{"function": {"name": "g"}}]);
    for family in families::all() {
        assert_eq!(family.speaker().read(&other, family.calls), json!(["", family.calls, []]));
    }
}

#[test]
fn text_that_breaks_a_call_off_is_kept() {
    for (family, text, content, calls) in [
        (GLM47, "<tool_call>f is a tag", "<tool_call>f is a tag", json!([])),
        (GEMMA4, "<|tool_call>call:f, then", "<|tool_call>call:f, then", json!([])),
        (GLM47, "<tool_call>f<arg_key>is a tag\n, so", "<arg_key>is a tag\n, so", json!([["f", {}]])),
        (GLM47, "<tool_call>f<arg_key>is a tag", "<arg_key>is a tag", json!([["f", ""]])),
        (GLM47, "<tool_call>f<arg_key>d</arg_key><arg_value>[1, ", "", json!([["f", "{\"d\": [1, "]])),
        (HARMONY, "No header", "No header", json!([])),
        (HARMONY, "<|channel|>final Hello", "<|channel|>final Hello", json!([])),
        (HARMONY, "<|channel|>analy", "", json!([])),
    ] {
        assert_eq!(family.speaker().read(&request(), text), json!(["", content, calls]));
    }
}

#[test]
fn a_bare_value_has_the_type_that_its_schema_gives_it() {
    let speaker = QWEN_XML.speaker();
    let optional = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    for (schema, text, value) in [
        (json!({"type": "string"}), "true", json!("true")),
        (json!({"type": "string"}), "\n {\"a\": 1}\n", json!("\n {\"a\": 1}\n")),
        (json!({"type": "string"}), "", json!("")),
        (json!({"type": "string"}), "a\n</parameter> ends it", json!("a\n</parameter> ends it")),
        (json!({"enum": ["1", "2"]}), "1", json!("1")),
        (json!({"$ref": "#/$defs/code"}), "007", json!("007")),
        (json!({"$ref": "#/$defs/code"}), "7", json!("7")),
        (json!({"$ref": "#/properties/a"}), "7", json!(7)),
        (json!({"type": "boolean"}), "True", json!(true)),
        (json!({"type": "number"}), " 1.5 ", json!(1.5)),
        (json!({"type": "integer"}), "about 5\"", json!("about 5\"")),
        (json!({"type": ["string", "integer"]}), "1.5", json!("1.5")),
        (optional.clone(), "None", json!(null)),
        (optional, "12", json!("12")),
        (json!({}), "[1]", json!([1])),
        (json!({}), "\"a\"", json!("\"a\"")),
        (json!({"type": "array"}), "[\"</parameter><parameter=b>\"]", json!(["</parameter><parameter=b>"])),
    ] {
        let body = offering(json!({"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}));
        let text = format!("<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>");
        assert_eq!(speaker.read(&body, &text), json!(["", "", [["f", {"a": value}]]]), "{schema}");
    }
}

#[test]
fn a_long_string_is_streamed_before_it_ends() {
    for (family, text) in
        [(GLM47, "<tool_call>f<arg_key>a</arg_key><arg_value>So far"), (GEMMA4, "<|tool_call>call:f{a:<|\"|>So far")]
    {
        let prompt = family.speaker().ask(&request()).unwrap();
        let mut parser = crate::text::OutputParser::new(&prompt.text.form).unwrap();
        parser.update(text, false);
        assert_eq!(parser.answer.calls[0].arguments, "{\"a\": \"So far");
    }
}

/// Work that grew with the square of the text would take minutes here.
#[test]
fn a_long_run_of_near_misses_is_read_a_character_at_a_time() {
    for (family, opening, filler) in [
        (QWEN_XML, "", "<tool_call>\n<function=f"),
        (QWEN_XML, "<tool_call><function=f><parameter=b>", "\n</parameter>  "),
        (GEMMA4, "<|tool_call>call:f{", "<|\"aaaaaaaa"),
        (HARMONY, "<|channel|>", "to=functions.f"),
        (KIMI, "<|tool_calls_section_begin|>", " "),
    ] {
        let (prompt, text) =
            (family.speaker().ask(&request()).unwrap(), opening.to_owned() + &filler.repeat((1 << 16) / filler.len()));
        let mut parser = crate::text::OutputParser::new(&prompt.text.form).unwrap();
        (0..=text.len()).for_each(|end| parser.update(&text[..end], end == text.len()));
        let arguments = parser.answer.calls.iter().map(|call| call.arguments.len()).sum::<usize>();
        assert!(parser.answer.content.len() + arguments >= text.len() - opening.len() - 16);
    }
}

#[test]
fn harmonys_channels_are_reasoning_content_and_calls() {
    let speaker = HARMONY.speaker();
    let message = |header: &str, body: &str| format!("{header}<|message|>{body}<|end|><|start|>assistant");
    let thought = message("<|channel|>analysis", "Hm.");
    let answer = format!("{thought}<|channel|>final<|message|>Yes.\n");
    let no_tools = with(&request(), "tool_choice", "none");
    assert_eq!(speaker.read(&no_tools, &answer), json!(["Hm.", "Yes.\n", []]));
    let kept = speaker.read(&with(&no_tools, "separate_reasoning", false), &answer);
    assert_eq!(kept, json!(["", "<|channel|>analysis<|message|>Hm.<|end|>\nYes.\n", []]));
    for header in [" to=functions.f<|channel|>commentary json", "<|channel|>analysis to=functions.f<|constrain|>json"] {
        let text = format!("{thought}{thought}{}{header}<|message|>{{}}", message("<|channel|>commentary", "Wait."));
        assert_eq!(speaker.read(&request(), &text), json!(["Hm.\nHm.", "Wait.", [["f", {}]]]));
    }
    let stopped = speaker.ask(&with(&no_tools, "stop", ".")).unwrap();
    let stopped = speaker.hear(&stopped, &speaker.model.encode(&answer, false).unwrap());
    assert_eq!(parts(&stopped), json!(["Hm.", "Yes", []]));
    let refusal = speaker.ask(&with(&no_tools, "reasoning_effort", "none")).err().unwrap();
    assert!(refusal.to_string().contains("cannot turn reasoning off"));
}

#[test]
fn harmonys_template_gets_earlier_reasoning_as_thinking() {
    let speaker =
        Speaker::new("{# <|start|><|channel|><|message|> #}{{ tools[0].function }}{{ messages[0].thinking }}", &[]);
    let call = json!({"function": {"name": "f", "arguments": "{}"}});
    let messages = json!([{"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]}]);
    let prompt = speaker.ask(&json!({"messages": messages, "tools": [{"function": {"name": "f"}}]})).unwrap();
    assert_eq!(speaker.text(&prompt.request.prompt), "{'name': 'f', 'description': ''}Hm.");
}

#[test]
fn granite_may_write_either_marker() {
    let text = GRANITE.calls.replace("<|tool_call|>", "<tool_call>");
    assert_eq!(GRANITE.speaker().read(&request(), &text), json!(["", "", GRANITE.expected_calls()]));
}

#[test]
fn kimis_ids_count_the_calls_of_the_conversation() {
    let (speaker, call) = (KIMI.speaker(), json!({"function": {"name": "f", "arguments": "{}"}}));
    let prompt = speaker.ask(&with(&request(), "messages", json!([{"role": "assistant", "tool_calls": [call, call]}])));
    let choice = speaker.hear(&prompt.unwrap(), &speaker.model.encode(KIMI.calls, false).unwrap());
    assert_eq!(choice.calls().iter().map(|call| &*call.id).collect::<Vec<_>>(), ["functions.f:2", "functions.f_all:3"]);
}

#[test]
fn a_template_that_writes_calls_but_not_tools_keeps_its_format() {
    // Like DeepSeek's own, it joins the arguments as text, and writes calls only where the content is null.
    let template = "{% for m in messages %}{% if m.content is none %}<｜tool▁calls▁begin｜><｜tool▁sep｜>\
        {{ '' + m.tool_calls[0].function.arguments }}{% else %}[{{ m.role }}: {{ m.content }}]{% endif %}{% endfor %}";
    let call = json!({"function": {"name": "f", "arguments": "{\"a\":1}"}});
    let messages = json!([{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "A"}]);
    let (speaker, body) = (Speaker::new(template, &[]), with(&request(), "messages", messages));
    let prompt = speaker.text(&speaker.ask(&body).unwrap().request.prompt);
    assert!(prompt.starts_with("[system: You can call these functions:\n{\"name\": \"f\""), "{prompt}");
    assert!(
        prompt.ends_with("<｜tool▁calls▁end｜>]<｜tool▁calls▁begin｜><｜tool▁sep｜>{\"a\": 1}[tool: A]"),
        "{prompt}"
    );
    assert_eq!(speaker.read(&body, DEEPSEEK_V31.calls)[2], DEEPSEEK_V31.expected_calls());

    // A model that was distilled from R1 has the template without its tokens.
    let template = format!("{{# ```json #}}{template}");
    let own = Speaker::new(&template, &["<｜tool▁calls▁begin｜>"]);
    assert_eq!(own.read(&body, DEEPSEEK_V3.calls)[2], DEEPSEEK_V3.expected_calls());
    let distilled = Speaker::new(&template, &[]).read(&body, r#"{"name": "f", "arguments": {}}"#);
    assert_eq!(distilled, json!(["", "", [["f", {}]]]));
}

#[test]
fn a_template_may_change_the_lists_in_its_namespaces() {
    let template = "{% set ns = namespace(ids=[1], n=2) %}{% for id in [ns.n, 3] %}{% set _ = ns.ids.append(id) %}\
        {% endfor %}{{ ns.ids.pop(0) }}{{ ns.ids.pop() }}{{ ns.ids }}";
    let speaker = Speaker::new(template, &[]);
    let prompt = speaker.ask(&with(&request(), "tool_choice", "none")).unwrap();
    assert_eq!(speaker.text(&prompt.request.prompt), "13[2]");
}

#[test]
fn a_call_with_absent_or_null_arguments_has_none() {
    let read =
        |signs: &str, text: &str| Speaker::new(&format!("{{# {signs} #}}{{{{ tools }}}}"), &[]).read(&request(), text);
    let kimi = "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>";
    for (signs, text) in [
        ("<tool_call>", r#"<tool_call>{"name": "f"}</tool_call>"#),
        ("<tool_call>", r#"<tool_call>{"name": "f", "arguments": null}</tool_call>"#),
        ("<tool_call>", r#"<tool_call>{"arguments": "", "name": "f"}</tool_call>"#),
        ("", r#"{"type": "function", "name": "f"}"#),
        ("[TOOL_CALLS][ARGS]", "[TOOL_CALLS]f[ARGS]null"),
        (kimi, &*format!("{kimi}<|tool_call_end|><|tool_calls_section_end|>")),
    ] {
        assert_eq!(read(signs, text), json!(["", "", [["f", {}]]]), "{text}");
    }
}

#[test]
fn qwen_may_leave_out_the_tag_before_a_function() {
    let (speaker, text) =
        (QWEN_XML.speaker(), "So:\n<function=f>\n<parameter=d>\n7\n</parameter>\n</function>\n</tool_call>");
    assert_eq!(speaker.read(&request(), text), json!(["", "So:", [["f", {"d": 7}]]]));
    assert_eq!(speaker.read(&request(), "a <function=g> b"), json!(["", "a <function=g> b", []]));
    assert_eq!(speaker.read(&with(&request(), "parallel_tool_calls", false), text), json!(["", text, []]));
}

#[test]
fn harmonys_reasoning_may_come_back_within_the_content() {
    let speaker = Speaker::new("{# <|start|><|channel|><|message|> #}{{ tools }}{{ messages[0].content }}", &[]);
    let text = format!("{}<|channel|>final<|message|>Yes.", HARMONY.reasoning);
    let content = &speaker.read(&with(&request(), "separate_reasoning", false), &text)[1];
    assert!(content.as_str().unwrap().contains("analysis"));
    assert_eq!(speaker.prompt(&json!({"messages": [{"role": "assistant", "content": content}]})).unwrap(), "NoneYes.");
}
