//! Published chat templates, against what transformers renders. `ci/chat-templates` fetches them and runs these tests.

use std::io::Write;

use serde_json::{Value, json};

use super::{Speaker, histories, with};
use crate::tools::ToolCall;

/// Each template's source and cases, or nothing if the rig has not made them.
fn templates() -> Vec<Value> {
    let Some(path) = std::env::var_os("BATON_TEMPLATE_CASES") else {
        // The test harness would hide `eprintln!`.
        writeln!(std::io::stderr(), "SKIPPED: the published chat templates; ci/chat-templates runs them").unwrap();
        return Vec::new();
    };
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn speaker_of(template: &Value) -> Speaker {
    let tokens: Vec<&str> = list(&template["tokens"]).iter().filter_map(Value::as_str).collect();
    Speaker::new(template["source"].as_str().unwrap(), &tokens)
}

#[test]
fn published_templates_render_as_in_transformers() {
    let (mut rendered, mut compared, mut failures) = (0, 0, Vec::new());
    for template in templates() {
        let speaker = Speaker::new(template["source"].as_str().unwrap(), &[]);
        let lists_tools = speaker.model.template.as_ref().is_ok_and(|template| template.supports_tools);
        let writes_calls = speaker.model.template.as_ref().is_ok_and(|it| it.writes_only_calls);
        let mut renders = false;
        for (index, chat) in list(&template["chats"]).iter().enumerate() {
            let prompt = speaker.prompt(&chat["body"]);
            renders |= prompt.is_ok();
            // Baton writes what a template leaves out, and transformers does not.
            let is_added_to =
                !lists_tools && (chat["body"]["tools"].is_array() || chat["has_calls"] == true && !writes_calls);
            let expected = list(&chat["prompts"]);
            if is_added_to || expected.is_empty() {
                continue;
            }
            let mut messages = list(&chat["messages"]).to_vec();
            speaker.model.template.iter().for_each(|template| template.repair(&mut messages));
            if messages != list(&chat["messages"]) {
                println!("{} chat {index} is repaired", template["name"]);
                continue;
            }
            compared += 1;
            match prompt {
                Ok(prompt) if expected.iter().any(|it| *it == prompt) => {}
                Ok(prompt) => {
                    let theirs = expected[0].as_str().unwrap();
                    let same = prompt.bytes().zip(theirs.bytes()).take_while(|(a, b)| a == b).count();
                    let near = |text: &str| text[text.floor_char_boundary(same.saturating_sub(40))..].to_owned();
                    let (ours, theirs) = (near(&prompt), near(theirs));
                    failures.push(format!(
                        "{} chat {index}:\n  ours   {ours:.120}\n  theirs {theirs:.120}",
                        template["name"]
                    ));
                }
                Err(why) => failures.push(format!("{} chat {index}: {why}", template["name"])),
            }
        }
        rendered += usize::from(renders);
        if !renders {
            println!("{} renders no chat", template["name"]);
        }
    }
    println!("{rendered} templates render, and {compared} prompts were compared with those of transformers");
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn a_call_that_a_published_template_renders_is_read_back() {
    let (mut count, mut failures) = (0, Vec::new());
    for template in templates().iter().filter(|template| template["format"].is_string()) {
        let (name, speaker) = (&template["name"], speaker_of(template));
        assert_eq!(speaker.model.template.as_ref().unwrap().tool_format.name, template["format"], "{name}");
        for answer in list(&template["answers"]) {
            let (body, text) = (&answer["body"], answer["text"].as_str().unwrap());
            let read = speaker.read(body, text);
            if read != answer["parts"] {
                failures.push(format!("{name}: {text:?} was read as {read}"));
            }
            if answer["can_be_forced"] == true && !speaker.allows(&with(body, "tool_choice", "required"), text.trim()) {
                failures.push(format!("{name}: the grammar does not allow {text:?}"));
            }
            count += 1;
        }
    }
    println!("{count} answers were read back");
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn every_history_fits_the_published_templates_of_served_families() {
    let (mut count, mut failures) = (0, Vec::new());
    for template in templates().iter().filter(|template| template["format"].is_string()) {
        let (speaker, shows_calls) = (speaker_of(template), !list(&template["answers"]).is_empty());
        for messages in histories::all() {
            failures.extend(
                histories::fault(&speaker, &messages, shows_calls).map(|why| format!("{} {why}", template["name"])),
            );
            count += 1;
        }
    }
    println!("{count} histories were made fit");
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// The history after the answer `text`, as a client sends it back.
fn next_turn(speaker: &Speaker, body: &Value, text: &str) -> Value {
    let choice = speaker.hear(&speaker.ask(body).unwrap(), &speaker.model.encode(text, false).unwrap());
    let call = |call: &ToolCall| json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}});
    let calls: Value = choice.calls().iter().map(call).collect();
    let mut messages = list(&body["messages"]).to_vec();
    messages.push(json!({
        "role": "assistant", "content": choice.content(), "reasoning_content": choice.reasoning(), "tool_calls": calls,
    }));
    messages.extend(choice.calls().iter().map(|call| json!({"role": "tool", "tool_call_id": call.id, "content": "3"})));
    if choice.calls().is_empty() {
        messages.push(json!({"role": "user", "content": "Go on."}));
    }
    with(body, "messages", messages)
}

#[test]
fn any_answer_can_be_sent_back_and_a_whole_one_begins_the_next_prompt() {
    let (mut count, mut failures) = (0, Vec::new());
    for template in templates().iter().filter(|template| template["format"].is_string()) {
        let (name, speaker) = (&template["name"], speaker_of(template));
        for answer in list(&template["answers"]) {
            let (body, text) = (&answer["body"], answer["text"].as_str().unwrap());
            // A token limit can cut it anywhere.
            for (end, _) in text.char_indices().step_by(23) {
                let refusal = speaker.prompt(&next_turn(&speaker, body, &text[..end])).err();
                failures.extend(refusal.map(|why| format!("{name}: {why} after {:?}", &text[..end])));
            }
            let (first, next) =
                (speaker.prompt(body).unwrap() + text, speaker.prompt(&next_turn(&speaker, body, text)));
            let next = next.unwrap_or_else(|why| why.to_string());
            if answer["is_kept"] == true && !next.starts_with(&first) {
                let same = first.bytes().zip(next.bytes()).take_while(|(a, b)| a == b).count();
                let [first, next] =
                    [&first, &next].map(|text| &text[text.floor_char_boundary(same.saturating_sub(20))..]);
                failures.push(format!("{name}: the first turn has {first:.80?}, and the next {next:.80?}"));
            }
            count += usize::from(answer["is_kept"] == true);
        }
    }
    println!("{count} answers were found whole in the next prompt");
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
