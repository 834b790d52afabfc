//! The formats that `--tool-call-parser` and `--reasoning-parser` name. They win over those of the chat template.

use baton_request::ModelCard;

use super::ReasoningMode;
use super::reasoning::REASONING_NAMES;
use crate::fields::shorten;
use crate::tools::{FORMAT_NAMES, HARMONY, JSON_LINES, ToolFormat};

/// `None` leaves a format to the template.
pub(crate) struct Parsers {
    /// The versions of the format. The template chooses among them, and the last is for any other template.
    tools: Option<&'static [&'static ToolFormat]>,
    reasoning: Option<ReasoningMode>,
}

/// Refuses a card whose parsers are unknown, or cannot work together.
pub fn check_parsers(card: &ModelCard) -> Result<(), String> {
    Parsers::of(card).map(drop)
}

impl Parsers {
    pub fn of(card: &ModelCard) -> Result<Self, String> {
        let tools = named("--tool-call-parser", card.tool_call_parser.as_deref(), &FORMAT_NAMES)?;
        let reasoning = named("--reasoning-parser", card.reasoning_parser.as_deref(), &REASONING_NAMES)?;
        match (tools.map(|versions| versions[0].is_harmony()), reasoning.map(|mode| mode == ReasoningMode::Channels)) {
            (Some(one), Some(other)) if one != other => {
                Err("--tool-call-parser and --reasoning-parser must both be gpt-oss, or neither".into())
            }
            _ => Ok(Self { tools, reasoning }),
        }
    }

    /// The formats for `template`, whose own format of calls is `own`. Harmony is the format of both or of neither.
    pub(super) fn choose(&self, template: &str, own: &'static ToolFormat) -> (&'static ToolFormat, ReasoningMode) {
        let tools = match (self.tools, self.reasoning) {
            (Some(versions), _) => ToolFormat::among(versions, template).unwrap_or(versions[versions.len() - 1]),
            (None, Some(ReasoningMode::Channels)) => &HARMONY,
            (None, Some(_)) if own.is_harmony() => &JSON_LINES,
            (None, _) => own,
        };
        let reasoning = match tools.is_harmony() {
            true => ReasoningMode::Channels,
            false => self.reasoning.unwrap_or_else(|| ReasoningMode::of(template)),
        };
        (tools, reasoning)
    }
}

/// SGLang and vLLM differ in their dashes and underscores, so neither counts.
fn named<T: Copy>(flag: &str, name: Option<&str>, table: &[(&str, T)]) -> Result<Option<T>, String> {
    let Some(name) = name.filter(|name| *name != "auto") else { return Ok(None) };
    let bare = |name: &str| name.replace(['-', '_'], "");
    let found = table.iter().find(|(names, _)| names.split(' ').any(|known| bare(known) == bare(name)));
    found.map(|(_, format)| Some(*format)).ok_or_else(|| {
        let known: Vec<&str> = table.iter().filter_map(|(names, _)| names.split(' ').next()).collect();
        format!("{flag} cannot be {:?}; leave it out, or use one of {}", shorten(name), known.join(", "))
    })
}
