//! The grammar of tool calls, in the model's own format.

use baton_request::Failure;
use serde_json::{Value, json};

use super::rules::{Refusal, Rules, literal, spaced_json_rule};
use super::schema::{Schema, any_of, enforceable, nested};
use super::{gemma, members, tags};
use crate::fields::shorten;
use crate::tools::pattern::MAX_ID_BYTES;
use crate::tools::{Arguments, Call, Piece, Tool, ToolSet};

/// Defines the rules `calls` and `after_marker`.
pub(super) fn rules(tools: &ToolSet) -> Result<String, Failure> {
    let (format, mut rules) = (tools.format, Rules::default());
    let call = match &format.call {
        Call::Object(key) => spaced_json_rule(any_of(object_schemas(tools, key))),
        Call::Headed(head, arguments) => {
            let mut write = |tool: &Tool| {
                headed(&mut rules, head, arguments, tool).map_err(|why| {
                    let (name, format) = (shorten(&tool.name), format.name);
                    Failure::invalid(
                        "tools",
                        format!("the tool {name:?} cannot be constrained in the {format} format: {why}"),
                    )
                })
            };
            tools.callable().map(&mut write).collect::<Result<Vec<_>, _>>()?.join(" | ")
        }
    };
    let (close, ending) = (literal(format.close), literal(format.ending));
    let marker = literal(format.markers.first().unwrap_or(&""));
    let openings = format.openings.iter().map(|opening| literal(opening)).collect::<Vec<_>>().join(" | ");
    let more = format.separator.filter(|_| !tools.is_single);
    let more = more.map(|separator| format!("({} call {close})*", literal(separator))).unwrap_or_default();
    Ok(format!(
        "calls: {marker} after_marker\nafter_marker: ({openings}) call {close} {more} {ending}\n{}call: {call}",
        rules.text
    ))
}

/// The schemas of calls that are JSON objects, with their arguments under `key`.
pub(super) fn object_schemas(tools: &ToolSet, key: &'static str) -> impl Iterator<Item = Value> {
    tools.callable().enumerate().map(move |(index, tool)| {
        let arguments = nested(schema_of(tool), &format!("tool{index}"));
        json!({
            "type": "object",
            "properties": {"name": {"const": tool.name}, key: arguments},
            "required": ["name", key],
            "additionalProperties": false,
        })
    })
}

fn schema_of(tool: &Tool) -> Schema {
    enforceable(tool.schema(), tool.is_strict)
}

/// A rule for one tool's head and arguments.
fn headed(rules: &mut Rules, head: &[Piece], arguments: &Arguments, tool: &Tool) -> Result<String, Refusal> {
    if tool.name.contains(|it: char| it.is_whitespace() || it.is_control() || "<>\"{[".contains(it)) {
        return Err("its name has white space or one of < > \" { [".into());
    }
    let spell = |piece: &Piece| match piece {
        Piece::Text(text) => literal(text),
        Piece::Name => literal(&tool.name),
        Piece::Id => format!("/[0-9A-Za-z]{{1,{MAX_ID_BYTES}}}/"),
    };
    let head = rules.terminal(&head.iter().map(spell).collect::<Vec<_>>().join(" "))?;
    let arguments = match arguments {
        Arguments::Json => rules.rule(&spaced_json_rule(schema_of(tool)))?,
        Arguments::Tagged(format) => tags::parameters(rules, format, &members::root(schema_of(tool))?)?,
        Arguments::Gemma => gemma::arguments(rules, &members::root(schema_of(tool))?)?,
    };
    rules.rule(&format!("{head} {arguments}"))
}
