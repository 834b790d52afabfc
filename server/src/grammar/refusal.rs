//! How a client is told that its grammar cannot be used.

use baton_request::Failure;

use crate::fields::shorten;

pub(super) fn refusal(field: &str, why: &str) -> Failure {
    Failure::invalid(field, format!("{field} cannot be used: {why}"))
}

/// An llguidance error for the client, without the excerpts of our own Lark text, which the client never saw.
pub(super) fn cause(error: impl ToString) -> String {
    let error = &*error.to_string();
    // Its advice here is about settings that a client does not have.
    if ["fuel", "too many", "Too many", "too large", "row has", "Unable to determine"]
        .iter()
        .any(|sign| error.contains(sign))
    {
        return "it is too complex".to_owned();
    }
    let placed = error.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
    let lines = placed.map_or(error, |(_, rest)| rest).lines().map(str::trim);
    let is_excerpt = |line: &&str| line.trim_start_matches(|c: char| c.is_ascii_digit() || c == ' ').starts_with('|');
    let told: Vec<&str> = lines.take_while(|line| !line.starts_with('<') && !is_excerpt(line)).map(shorten).collect();
    told[..told.len().min(4)].join(" ")
}
