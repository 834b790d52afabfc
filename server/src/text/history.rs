//! The form in which a template wants earlier calls. Most take their arguments as objects and their missing content as
//! an empty string, but DeepSeek's own want text and null.

use serde_json::{Map, Value, json};

use crate::python::spaced_json;

const PROBE: &str = "probe_value";

#[derive(Clone, Copy, Default)]
pub(super) struct HistoryForm {
    has_text_arguments: bool,
    has_null_content: bool,
}

impl HistoryForm {
    /// Finds the form by rendering a call in each. Objects are preferred, and then the shorter prompt, because a
    /// template may make a second message of empty content.
    pub fn of(render: impl Fn(&Map<String, Value>) -> Option<String>) -> Self {
        let forms = [(false, false), (false, true), (true, false), (true, true)];
        let forms = forms.map(|(has_text_arguments, has_null_content)| Self { has_text_arguments, has_null_content });
        let working = forms.into_iter().filter_map(|form| {
            let prompt = render(&form.probe()).filter(|prompt| prompt.contains(PROBE))?;
            Some((form, prompt.len()))
        });
        working.min_by_key(|(form, length)| (form.has_text_arguments, *length)).unwrap_or_default().0
    }

    fn probe(self) -> Map<String, Value> {
        let parameters = json!({"type": "object", "properties": {"a": {"type": "string", "description": "A"}}});
        let tool = json!({"type": "function", "function": {"name": "f", "description": "F", "parameters": parameters}});
        let call = json!({"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"a": PROBE}}});
        let mut messages = [
            json!({"role": "user", "content": "Go."}),
            json!({"role": "assistant", "content": "", "tool_calls": [call]}),
            json!({"role": "tool", "tool_call_id": "123456789", "content": "Done."}),
        ];
        self.apply(&mut messages);
        let variables =
            [("messages", json!(messages)), ("tools", json!([tool])), ("add_generation_prompt", json!(true))];
        variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }

    pub fn apply(self, messages: &mut [Value]) {
        for message in messages.iter_mut().filter(|message| message["tool_calls"].is_array()) {
            if self.has_null_content && message["content"] == "" {
                message["content"] = Value::Null;
            }
            let calls = message["tool_calls"].as_array_mut().into_iter().flatten();
            for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
                if self.has_text_arguments && !arguments.is_string() {
                    *arguments = spaced_json(arguments).into();
                }
            }
        }
    }
}
