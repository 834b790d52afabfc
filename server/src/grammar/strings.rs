//! The strings that a schema allows, as a lexeme, for formats that write them with no escapes.

use serde_json::Value;

use super::gaps::DATE;
use super::lookaround;
use super::members::{ANY_KEYWORDS, allow_only, branches};
use super::rules::{Refusal, Rules, bound, literal, unenforceable};
use super::schema::LENIENT;
use crate::tools::{Types, referenced};

const MAX_DEPTH: usize = 16;
/// The longest pattern whose lookarounds are rewritten here, outside a grammar's process.
const MAX_REWRITTEN_BYTES: usize = 512;
/// Keeping the closing tag out of a string costs work for each length up to its bound. A string with a higher bound than
/// this has no `<` instead, with which every closing tag begins.
const MAX_COUNTED_LENGTH: u32 = 256;
/// The days of each month. [`DATE`] adds the rule of leap years.
const DAY: &str = "[0-9]{4}-(?:[0-9]{2}-(?:0[1-9]|[12][0-9]|30)|(?:0[13578]|1[02])-31)";
const TIME: &str =
    r"(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]{1,9})?(?:Z|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])";
const LABEL: &str = "[A-Za-z0-9](?:-?[A-Za-z0-9]){0,24}";
const OCTET: &str = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
const HEX: &str = "[0-9a-fA-F]";
const URI_CHARACTER: &str = r"(?:[-A-Za-z0-9._~!$&'()*+,;=:@\/?]|%[0-9a-fA-F]{2})";

/// The expression for a string that meets `schema` and does not have `end` in it.
pub(super) fn ending_at(rules: &mut Rules, root: &Value, schema: &Value, end: &str) -> Result<String, Refusal> {
    allowed(rules, root, schema, Some(end), 0)
}

/// `end` is `None` where another part of the expression keeps it out.
fn allowed(
    rules: &mut Rules,
    root: &Value,
    schema: &Value,
    mut end: Option<&str>,
    depth: usize,
) -> Result<String, Refusal> {
    if depth == MAX_DEPTH {
        return Err(unenforceable("$ref"));
    }
    if !Types::of(root, schema).has(Types::STRING) {
        return Err(unenforceable("allOf"));
    }
    allow_only(schema, &[ANY_KEYWORDS], "$ref allOf anyOf oneOf const enum")?;
    let mut parts = own_constraints(rules, schema)?;
    end = end.filter(|_| !has_high_bound(schema));
    let visited = ["anyOf", "oneOf", "enum"].map(|keyword| schema[keyword].as_array().map_or(0, Vec::len));
    rules.visit(parts.iter().map(String::len).sum::<usize>() + 16 * visited.iter().sum::<usize>())?;
    let target = schema.get("$ref").map(|_| referenced(root, schema).ok_or_else(|| unenforceable("$ref")));
    for part in schema["allOf"].as_array().into_iter().flatten().chain(target.transpose()?) {
        parts.push(allowed(rules, root, part, end.take(), depth + 1)?);
    }
    for keyword in ["anyOf", "oneOf"].into_iter().filter(|keyword| schema.get(keyword).is_some()) {
        let each = branches(root, schema, keyword, Types::STRING)?.into_iter();
        let end = end.take();
        let each: Result<Vec<_>, _> = each.map(|branch| allowed(rules, root, branch, end, depth + 1)).collect();
        parts.push(format!("({})", each?.join(" | ")));
    }
    if parts.is_empty() {
        parts.push("TEXT".into());
    }
    parts.extend(end.map(|end| format!("~(TEXT {} TEXT)", literal(end))));
    Ok(format!("({})", parts.join(" & ")))
}

fn has_high_bound(schema: &Value) -> bool {
    schema["maxLength"].as_f64().is_some_and(|most| most > f64::from(MAX_COUNTED_LENGTH))
}

fn own_constraints(rules: &mut Rules, schema: &Value) -> Result<Vec<String>, Refusal> {
    let mut parts = Vec::new();
    let lists = [schema.get("const").map(std::slice::from_ref), schema["enum"].as_array().map(Vec::as_slice)];
    for values in lists.into_iter().flatten() {
        let texts: Vec<String> = values.iter().filter_map(Value::as_str).map(literal).collect();
        if texts.is_empty() {
            return Err(unenforceable("enum"));
        }
        parts.push(format!("({})", texts.join(" | ")));
    }
    let [least, most] = ["minLength", "maxLength"].map(|keyword| schema[keyword].as_f64().map(|count| count as u32));
    if least.is_some() || most.is_some() {
        let character = if has_high_bound(schema) { "[^<]" } else { "(?s:.)" };
        parts.push(format!("/{character}{{{},{}}}/", least.unwrap_or(0), bound(most)));
    }
    for pattern in plain_patterns(rules, schema)? {
        // A pattern may match anywhere in the string, unless it is anchored.
        let free = |is_anchored| if is_anchored { "" } else { "(?s:.*)" };
        let (before, after) = (free(pattern.contains('^') && !pattern.starts_with('[')), free(pattern.contains('$')));
        parts.push(format!("/{before}(?:{}){after}/", llguidance::regex_to_lark(&pattern, "dw")));
    }
    parts.extend(schema["format"].as_str().map(format).transpose()?);
    Ok(parts)
}

/// Patterns with no lookarounds that stand for that of `schema`.
fn plain_patterns(rules: &mut Rules, schema: &Value) -> Result<Vec<String>, Refusal> {
    let Some(pattern) = schema["pattern"].as_str() else { return Ok(Vec::new()) };
    if lookaround::looks_plain(pattern) {
        return Ok(vec![pattern.to_owned()]);
    }
    let can_be_afforded = pattern.len() <= MAX_REWRITTEN_BYTES && rules.take_rewrite();
    let patterns = can_be_afforded.then(|| lookaround::as_several(pattern)).flatten();
    patterns.or(schema.get(LENIENT).map(|_| Vec::new())).ok_or_else(|| unenforceable("pattern"))
}

/// The usual spellings of a format, if one regex has them.
pub(super) fn format_regex(name: &str) -> Option<String> {
    Some(format(name).ok()?.strip_prefix('/')?.strip_suffix('/')?.to_owned())
}

/// The usual spellings of a format.
fn format(name: &str) -> Result<String, Refusal> {
    let (date, host) = (format!("(/{DATE}/ & /{DAY}/)"), format!(r"{LABEL}(?:\.{LABEL}){{0,4}}"));
    let clock = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)";
    let group = format!("{HEX}{{1,4}}");
    Ok(match name {
        "date" => date,
        "time" => format!("/{TIME}/"),
        "date-time" => format!("({date} /T{TIME}/)"),
        "duration" => {
            format!(
                "/P(?:[0-9]+W|{clock}|(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)(?:{clock})?)/"
            )
        }
        "email" => format!(r"/[-A-Za-z0-9_+]+(?:\.[-A-Za-z0-9_+]+)*@{host}/"),
        "hostname" => format!("/{host}/"),
        "ipv4" => format!(r"/{OCTET}(?:\.{OCTET}){{3}}/"),
        "ipv6" => {
            format!("/{group}(?::{group}){{7}}|(?:{group}(?::{group}){{0,3}})?::(?:{group}(?::{group}){{0,2}})?/")
        }
        "uuid" => format!("/{HEX}{{8}}(?:-{HEX}{{4}}){{3}}-{HEX}{{12}}/"),
        "uri" => format!(
            r"/[a-z][-a-z0-9+.]*:(?:\/\/(?:{host}(?::[0-9]{{1,5}})?)?(?:[\/?]{URI_CHARACTER}*)?|[A-Za-z0-9]{URI_CHARACTER}*)(?:#{URI_CHARACTER}*)?/"
        ),
        _ => return Err(unenforceable("format")),
    })
}
