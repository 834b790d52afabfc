//! The fields that ask for structured output.

use baton_request::Failure;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::fields::{Fields, parse_tree, shorten};
use crate::grammar::OutputFormat;

/// OpenAI's `response_format`, or SGLang's `json_schema` or `regex`, with the name of the one that was given.
pub(super) fn read(fields: &mut Fields) -> Result<Option<(&'static str, OutputFormat)>, Failure> {
    let json_schema = match fields.tree("json_schema")? {
        Some(Value::String(text)) => Some(parse_tree("json_schema", &text)?),
        other => other,
    };
    let given = [
        ("response_format", response_format(fields)?),
        ("json_schema", json_schema.map(|schema| json_format("json_schema", schema)).transpose()?),
        ("regex", regex(fields)?),
    ];
    let mut given = given.into_iter().filter_map(|(name, format)| Some((name, format?)));
    match (given.next(), given.next()) {
        (Some((first, _)), Some((second, _))) => {
            Err(Failure::invalid(second, format!("give {first} or {second}, not both")))
        }
        (only, _) => Ok(only),
    }
}

fn regex(fields: &mut Fields) -> Result<Option<OutputFormat>, Failure> {
    let Some(regex) = fields.get::<String>("regex")? else { return Ok(None) };
    if regex.is_empty() {
        return Err(Failure::invalid("regex", "regex is empty, so no text but the empty one matches it; leave it out"));
    }
    // llguidance would drop it.
    if (regex.len() - regex.trim_end_matches('\\').len()) % 2 == 1 {
        return Err(Failure::invalid("regex", "regex ends with a backslash that escapes nothing"));
    }
    Ok(Some(OutputFormat::Regex(regex)))
}

fn response_format(fields: &mut Fields) -> Result<Option<OutputFormat>, Failure> {
    const NAME: &str = "response_format";
    let invalid = |why: String| Failure::invalid(NAME, format!("{NAME} {why}"));
    let mut format = fields.object(NAME)?;
    let kind = format.get::<String>("type").map_err(|_| invalid("must have a string as its type".into()))?;
    let mut tree = |name| format.get::<&RawValue>(name)?.map(|raw| parse_tree(NAME, raw.get())).transpose();
    // OpenAI wraps the schema, and llama.cpp and SGLang take it bare too.
    let (wrapper, bare) = (tree("json_schema")?, tree("schema")?);
    let implied = if wrapper.is_some() || bare.is_some() { "json_schema" } else { "text" };
    let schema = wrapper.and_then(|mut wrapper| wrapper.get_mut("schema").map(Value::take)).or(bare);
    let schema = match kind.as_deref().unwrap_or(implied) {
        "text" if schema.is_some() => return Err(invalid("has a schema, but the type text".into())),
        "text" => return Ok(None),
        "json_object" => schema.unwrap_or_else(|| json!({"type": "object"})),
        "json_schema" => schema.ok_or_else(|| invalid("must have its schema in json_schema.schema".into()))?,
        other => {
            return Err(invalid(format!("has the type {:?}; use text, json_object or json_schema", shorten(other))));
        }
    };
    json_format(NAME, schema).map(Some)
}

fn json_format(name: &str, schema: Value) -> Result<OutputFormat, Failure> {
    match schema {
        Value::Object(schema) => Ok(OutputFormat::Json(schema)),
        Value::Bool(true) => Ok(OutputFormat::Json(Map::new())),
        _ => Err(Failure::invalid(name, format!("the schema in {name} must be a JSON object"))),
    }
}
