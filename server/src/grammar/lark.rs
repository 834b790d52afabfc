//! Writes the grammar of an answer from what its request asks for.

use baton_request::{Failure, Grammar};
use serde_json::{Value, json};

use super::schema::{Schema, enforceable, longest_pattern, nested};
use crate::fields::at_most;
use crate::text::{ReasoningMode, THINK, THINK_END};
use crate::tools::{ToolChoice, ToolFormat, ToolSet};

const MAX_GRAMMAR_BYTES: usize = 256 << 10;
/// The cost of one step through a regex grows with the square of its length.
const MAX_REGEX_BYTES: usize = 4 << 10;
/// Between two parts of JSON: a space, or a new line and its indent. So a model cannot spend its answer on white space.
const JSON_SPACE: &str = r"\x20|\x0A[\x20\x09]{0,24}";
const JSON_RULE: &str = "%json ";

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
        let (field, answer) = match (self.format, self.tools) {
            (Some((field, format)), None) => (*field, format!("answer: {}", expression(format))),
            (Some((field, format)), Some(tools)) if tools.choice == ToolChoice::Auto => {
                (*field, format_or_calls(format, tools))
            }
            (_, Some(tools)) if tools.choice != ToolChoice::Auto => {
                ("tools", format!("answer: calls\n{}", calls(tools)))
            }
            (None, Some(tools)) if tools.is_strict => ("tools", prose_or_calls(tools)),
            _ => return Ok(None),
        };
        at_most(field, self.longest_regex(), MAX_REGEX_BYTES, "bytes in one regex")?;
        let thought = format!("thought[lazy]: TEXT {}\nSPACE: /[ \\n]{{1,4}}/", json!(THINK_END));
        let start = match self.thinking {
            ReasoningMode::Never => "start: answer".to_owned(),
            ReasoningMode::Open => format!("start: thought SPACE? answer\n{thought}"),
            ReasoningMode::Optional => format!("start: ({} thought SPACE?)? answer\n{thought}", json!(THINK)),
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
        tools.map(|tool| longest_pattern(&tool.parameters)).chain(own).max().unwrap_or(0)
    }
}

fn expression(format: &OutputFormat) -> String {
    match format {
        OutputFormat::Json(schema) => json_rule(enforceable(schema, true), json!({"whitespace_pattern": JSON_SPACE})),
        OutputFormat::Regex(regex) => format!("/{}/", llguidance::regex_to_lark(regex, "")),
    }
}

/// A schema's own `x-guidance` is replaced, because it could lift the bound on white space.
fn json_rule(mut schema: Schema, mut options: Value) -> String {
    // The compiler makes its branches exclude each other.
    options["coerce_one_of"] = json!(true);
    schema.insert("x-guidance".into(), options);
    format!("{JSON_RULE}{}", Value::Object(schema))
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

fn any_of(schemas: impl Iterator<Item = Value>) -> Schema {
    Schema::from_iter([("anyOf".to_owned(), schemas.collect())])
}

fn call_schemas(tools: &ToolSet) -> impl Iterator<Item = Value> {
    tools.callable().enumerate().map(|(index, tool)| {
        let (key, arguments) = (
            tools.format.arguments_key(),
            nested(enforceable(&tool.parameters, tool.is_strict), &format!("tool{index}")),
        );
        json!({
            "type": "object",
            "properties": {"name": {"const": tool.name}, key: arguments},
            "required": ["name", key],
            "additionalProperties": false,
        })
    })
}

/// Defines the rule `calls`, and `after_marker` in a tool format that has a marker. Calls are spaced as templates write
/// them.
fn calls(tools: &ToolSet) -> String {
    let options = json!({"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": false});
    let more = |rule: &str| if tools.is_single { String::new() } else { format!("({rule})*") };
    let marker = json!(tools.format.marker());
    let rules = match tools.format {
        ToolFormat::Hermes => format!(
            "calls: {marker} after_marker\nafter_marker: tagged {}\ntagged: \"\\n\" call \"\\n</tool_call>\"",
            more(&format!("\"\\n\" {marker} tagged"))
        ),
        ToolFormat::Mistral => {
            format!("calls: {marker} after_marker\nafter_marker: (\" [\" | \"[\") call {} \"]\"", more("\", \" call"))
        }
        ToolFormat::Llama3 | ToolFormat::JsonLines => format!("calls: call {}", more("\"\\n\" call")),
    };
    format!("{rules}\ncall: {}", json_rule(any_of(call_schemas(tools)), options))
}

fn prose_or_calls(tools: &ToolSet) -> String {
    match tools.format.marker() {
        Some(marker) => {
            format!("answer: TEXT | lead after_marker\nlead[lazy]: TEXT {}\n{}", json!(marker), calls(tools))
        }
        None => format!("answer: /\\s*[^{{\\s](?s:.*)/ | calls\n{}", calls(tools)),
    }
}

fn format_or_calls(format: &OutputFormat, tools: &ToolSet) -> String {
    match (format, tools.format.marker()) {
        // Both begin with a brace, and two JSON rules cannot share one.
        (OutputFormat::Json(schema), None) => {
            let either = any_of([nested(schema.clone(), "answer")].into_iter().chain(call_schemas(tools)));
            format!("answer: {}", expression(&OutputFormat::Json(either)))
        }
        _ => format!("answer: own | calls\nown: {}\n{}", expression(format), calls(tools)),
    }
}
