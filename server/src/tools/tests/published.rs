//! Published chat templates, against what transformers renders. `ci/chat-templates` fetches them and runs these tests.

use std::io::Write;

use serde_json::Value;

use super::{Speaker, with};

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

#[test]
fn published_templates_render_as_in_transformers() {
    let (mut rendered, mut compared, mut failures) = (0, 0, Vec::new());
    for template in templates() {
        let speaker = Speaker::new(template["source"].as_str().unwrap(), &[]);
        let lists_tools = speaker.model.template.as_ref().is_ok_and(|template| template.supports_tools);
        let writes_calls = speaker.model.template.as_ref().is_ok_and(|it| it.tool_format.example().is_some());
        let mut renders = false;
        for (index, chat) in list(&template["chats"]).iter().enumerate() {
            let prompt = speaker.ask(&chat["body"]).map(|prompt| speaker.text(&prompt.request.prompt));
            renders |= prompt.is_ok();
            // Baton writes what a template leaves out, and transformers does not.
            let is_added_to =
                !lists_tools && (chat["body"]["tools"].is_array() || chat["has_calls"] == true && !writes_calls);
            let expected = list(&chat["prompts"]);
            if is_added_to || expected.is_empty() {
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
        let (name, tokens) = (&template["name"], list(&template["tokens"]).iter().filter_map(Value::as_str));
        let speaker = Speaker::new(template["source"].as_str().unwrap(), &tokens.collect::<Vec<_>>());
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
