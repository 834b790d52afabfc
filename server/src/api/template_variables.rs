//! The fields that set a chat template's variables.

use baton_request::Failure;
use serde_json::{Map, Value};

use crate::fields::Fields;

/// A template's variables: `chat_template_kwargs`, with defaults from the request's other fields.
pub(super) struct TemplateVariables {
    pub values: Map<String, Value>,
    /// The field that turns reasoning off, if one does.
    pub stops_thinking: Option<&'static str>,
}

impl TemplateVariables {
    pub fn read(fields: &mut Fields) -> Result<Self, Failure> {
        let mut values = match fields.tree("chat_template_kwargs")? {
            None => Map::new(),
            Some(Value::Object(values)) => values,
            Some(_) => return Err(Failure::invalid("chat_template_kwargs", "chat_template_kwargs must be an object")),
        };
        values.entry("documents").or_insert(fields.tree("documents")?.unwrap_or_default());

        let (mut thinking, thinks) = object_or_flag(fields, "thinking")?;
        let (mut reasoning, has_reasoning) = object_or_flag(fields, "reasoning")?;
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
            ("thinking", thinks.or(thinking.get::<String>("type")?.map(|kind| is_on(&kind)).transpose()?)),
            ("reasoning", has_reasoning.or(reasoning.get("enabled")?)),
        ];
        let switch = switches.into_iter().find_map(|(name, is_on)| Some((name, is_on?)));
        let switch = switch.or(effort.as_ref().map(|(name, effort)| (*name, effort != "none")));
        if let Some((_, effort)) = effort {
            values.entry("reasoning_effort").or_insert(effort.into());
        }
        // Families name the switch differently. If the variables have it under one name, that goes for the other too.
        let names = ["enable_thinking", "thinking"];
        let given = names.iter().find_map(|name| values.get(*name)).cloned();
        if let Some((_, is_on)) = switch {
            for name in names {
                values.entry(name).or_insert_with(|| given.clone().unwrap_or(is_on.into()));
            }
        }
        let stops_thinking = switch.filter(|&(_, is_on)| !is_on && given.is_none()).map(|(name, _)| name);
        Ok(Self { values, stops_thinking })
    }
}

fn object_or_flag<'a>(fields: &mut Fields<'a>, name: &str) -> Result<(Fields<'a>, Option<bool>), Failure> {
    Ok(match fields.peek(name) {
        Some("true" | "false") => (Fields::default(), fields.get(name)?),
        _ => (fields.object(name)?, None),
    })
}

fn is_on(thinking_type: &str) -> Result<bool, Failure> {
    match thinking_type {
        "enabled" | "adaptive" | "auto" => Ok(true),
        "disabled" => Ok(false),
        _ => Err(Failure::invalid("thinking", "the type of thinking must be enabled, adaptive, auto or disabled")),
    }
}
