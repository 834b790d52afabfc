//! Writes the grammar of an answer from what its request asks for.

use baton_request::{Failure, Grammar};
use serde_json::{Value, json};

use super::calls;
use super::rules::{JSON_RULE, MAX_GRAMMAR_BYTES, json_rule, literal};
use super::schema::{Schema, any_of, enforceable, longest_pattern, nested};
use crate::fields::at_most;
use crate::text::{HARMONY_RULES, ReasoningMode};
use crate::tools::{Call, ToolChoice, ToolSet};

/// The cost of one step through a regex grows with the square of its length.
const MAX_REGEX_BYTES: usize = 4 << 10;
/// Between two parts of JSON: a space, or a new line and its indent. So a model cannot spend its answer on white space.
const JSON_SPACE: &str = r"\x20|\x0A[\x20\x09]{0,24}";

/// What an answer's own text must be.
#[derive(Clone)]
pub(crate) enum OutputFormat {
    Json(Schema),
    Regex(String),
}

/// All that constrains an answer.
#[derive(Default)]
pub(crate) struct Constraints<'a> {
    /// The output format, and the field that asked for it.
    pub format: Option<&'a (&'static str, OutputFormat)>,
    pub tools: Option<&'a ToolSet>,
    pub thinking: ReasoningMode,
}

impl Constraints<'_> {
    /// The grammar, or `None` if the answer is unconstrained.
    pub fn grammar(&self) -> Result<Option<Grammar>, Failure> {
        // What comes before content.
        let lead = if self.thinking == ReasoningMode::Channels { "before_content " } else { "" };
        let (field, answer) = match (self.format, self.tools) {
            (Some((field, format)), None) => (*field, format!("answer: {lead}own\nown: {}", expression(format))),
            (Some((field, format)), Some(tools)) if tools.choice == ToolChoice::Auto => {
                (*field, format_or_calls(lead, format, tools)?)
            }
            (_, Some(tools)) if tools.choice != ToolChoice::Auto => {
                ("tools", format!("answer: calls\n{}", calls::rules(tools)?))
            }
            (None, Some(tools)) if tools.is_strict => ("tools", prose_or_calls(lead, tools)?),
            _ => return Ok(None),
        };
        at_most(field, self.longest_regex(), MAX_REGEX_BYTES, "bytes in one regex")?;
        let thought = |close| format!("thought[lazy]: TEXT {}\nSPACE: /[ \\n]{{1,4}}/", literal(close));
        let start = match self.thinking {
            ReasoningMode::Never => "start: answer".to_owned(),
            ReasoningMode::Open(tags) => format!("start: thought SPACE? answer\n{}", thought(tags.close)),
            ReasoningMode::Optional(tags) => {
                format!("start: ({} thought SPACE?)? answer\n{}", literal(tags.open), thought(tags.close))
            }
            ReasoningMode::Channels => HARMONY_RULES.to_owned(),
        };
        let lark = format!("{start}\n{answer}\nTEXT: /(?s:.*)/\n");
        at_most(field, lark.len(), MAX_GRAMMAR_BYTES, "bytes as a grammar")?;
        Ok(Some(Grammar { field: field.to_owned(), lark: lark.into() }))
    }

    fn longest_regex(&self) -> usize {
        let own = self.format.map(|(_, format)| match format {
            OutputFormat::Json(schema) => longest_pattern(schema),
            OutputFormat::Regex(regex) => regex.len(),
        });
        let tools = self.tools.into_iter().flat_map(ToolSet::callable);
        tools.map(|tool| longest_pattern(tool.schema())).chain(own).max().unwrap_or(0)
    }
}

fn expression(format: &OutputFormat) -> String {
    match format {
        OutputFormat::Json(schema) => json_rule(enforceable(schema, true), json!({"whitespace_pattern": JSON_SPACE})),
        OutputFormat::Regex(regex) => format!("/{}/", llguidance::regex_to_lark(regex, "")),
    }
}

/// `lark`, which a [`Constraints`] wrote, with each of its schemas edited. A rule has one line, and a schema is a whole rule.
pub(super) fn map_schemas(lark: &str, mut edit: impl FnMut(&mut Value)) -> String {
    let mut edited = |line: &str| {
        let (name, rule) = line.split_once(": ")?;
        let mut schema = serde_json::from_str(rule.strip_prefix(JSON_RULE)?).ok()?;
        edit(&mut schema);
        Some(format!("{name}: {JSON_RULE}{schema}"))
    };
    lark.split('\n').map(|line| edited(line).unwrap_or_else(|| line.to_owned())).collect::<Vec<_>>().join("\n")
}

fn prose_or_calls(lead: &str, tools: &ToolSet) -> Result<String, Failure> {
    let markers: Vec<String> = tools.format.markers.iter().map(|marker| literal(marker)).collect();
    let answer = match (lead, markers.is_empty()) {
        ("", true) => "/\\s*[^{\\s](?s:.*)/ | calls".to_owned(),
        ("", false) => format!("TEXT | lead after_marker\nlead[lazy]: TEXT ({})", markers.join(" | ")),
        _ => format!("{lead}LAST_MESSAGE | calls"),
    };
    Ok(format!("answer: {answer}\n{}", calls::rules(tools)?))
}

fn format_or_calls(lead: &str, format: &OutputFormat, tools: &ToolSet) -> Result<String, Failure> {
    Ok(match (format, &tools.format.call) {
        // Both begin with a brace, and two JSON rules cannot share one.
        (OutputFormat::Json(schema), Call::Object(key)) if tools.format.markers.is_empty() => {
            let either = [nested(schema.clone(), "answer")].into_iter().chain(calls::object_schemas(tools, key));
            format!("answer: {}", expression(&OutputFormat::Json(any_of(either))))
        }
        _ => format!("answer: {lead}own | calls\nown: {}\n{}", expression(format), calls::rules(tools)?),
    })
}
