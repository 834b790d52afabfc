//! The fields that set a chat template's variables.

use baton_request::Failure;
use serde_json::{Map, Value};

use crate::fields::Fields;

/// `chat_template_kwargs`, over what other fields set.
pub(super) struct Variables {
    pub values: Map<String, Value>,
    /// The field that turns reasoning off, if one does.
    pub stops_thinking: Option<&'static str>,
}

impl Variables {
    pub fn read(fields: &mut Fields) -> Result<Self, Failure> {
        let mut values = match fields.tree("chat_template_kwargs")? {
            None => Map::new(),
            Some(Value::Object(values)) => values,
            Some(_) => return Err(Failure::invalid("chat_template_kwargs", "chat_template_kwargs must be an object")),
        };
        values.entry("documents").or_insert(fields.tree("documents")?.unwrap_or_default());

        let (mut thinking, mut reasoning) = (fields.object("thinking")?, fields.object("reasoning")?);
        thinking.refuse(&["budget_tokens"])?;
        reasoning.refuse(&["exclude", "max_tokens"])?;
        let efforts = [
            ("thinking", thinking.get::<String>("effort")?),
            ("reasoning", reasoning.get("effort")?),
            ("reasoning_effort", fields.get("reasoning_effort")?),
        ];
        let effort = efforts.into_iter().find_map(|(name, effort)| Some((name, effort?)));
        let switches = [
            ("enable_thinking", fields.get("enable_thinking")?),
            ("thinking", thinking.get::<String>("type")?.map(|kind| kind != "disabled")),
            ("reasoning", reasoning.get("enabled")?),
        ];
        let switch = switches.into_iter().find_map(|(name, is_on)| Some((name, is_on?)));
        let switch = switch.or(effort.as_ref().map(|(name, effort)| (*name, effort != "none")));
        if let Some((_, effort)) = effort {
            values.entry("reasoning_effort").or_insert(effort.into());
        }
        // Families name the switch differently.
        let names = ["enable_thinking", "thinking"];
        let switch = switch.filter(|_| !names.iter().any(|name| values.contains_key(*name)));
        values.extend(switch.iter().flat_map(|&(_, is_on)| names.map(|name| (name.to_owned(), is_on.into()))));
        Ok(Self { values, stops_thinking: switch.and_then(|(name, is_on)| (!is_on).then_some(name)) })
    }
}
