//! The form in which a template wants earlier calls. Most take their arguments as objects and their missing content as
//! an empty string, but DeepSeek's own want text and null.

use serde_json::Value;

use super::repairs::sample;
use crate::python::spaced_json;

#[derive(Clone, Copy, Default)]
pub(super) struct HistoryForm {
    has_text_arguments: bool,
    has_null_content: bool,
}

impl HistoryForm {
    /// Finds the form by rendering a call in each. Objects are preferred, and then the shorter prompt, because a
    /// template may make a second message of empty content.
    pub fn of(render: impl Fn(Vec<Value>) -> Option<String>) -> Self {
        let forms = [(false, false), (false, true), (true, false), (true, true)];
        let forms = forms.map(|(has_text_arguments, has_null_content)| Self { has_text_arguments, has_null_content });
        let working = forms.into_iter().filter_map(|form| {
            let (mut messages, texts) = sample("user call result");
            form.apply(&mut messages);
            let prompt = render(messages).filter(|prompt| prompt.contains(&texts[1]))?;
            Some((form, prompt.len()))
        });
        working.min_by_key(|(form, length)| (form.has_text_arguments, *length)).unwrap_or_default().0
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
