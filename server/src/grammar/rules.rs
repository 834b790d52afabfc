//! The Lark rules of one request's calls, while they are being written.

use baton_budget::job::{self, Work};
use serde_json::{Value, json};

use super::schema::{Schema, subschemas};
use crate::tools::Types;

/// Why a tool's calls cannot be constrained. It completes a sentence about the tool.
pub(super) type Refusal = String;

pub(super) const MAX_GRAMMAR_BYTES: usize = 256 << 10;
pub(super) const JSON_RULE: &str = "%json ";
/// The limit on the schemas that are visited and the text that is made of them. References can multiply both.
const MAX_WORK: usize = 4 * MAX_GRAMMAR_BYTES;
const WORK_PER_SCHEMA: usize = 64;
/// Rewriting a pattern that has lookarounds can take about as long as tokenizing this much text.
const REWRITE_WORK: Work = Work::text(32 << 10);
const MAX_REWRITES: usize = 64;
const TOO_LARGE: &str = "its grammar is too large";

#[derive(Default)]
pub(super) struct Rules {
    pub text: String,
    names: usize,
    work: usize,
    rewrites: usize,
}

impl Rules {
    /// A new rule's name, to be defined later.
    pub fn name(&mut self) -> String {
        self.names += 1;
        format!("rule{}", self.names)
    }

    pub fn define(&mut self, name: String, body: &str) -> Result<String, Refusal> {
        self.text.extend([name.as_str(), ": ", body, "\n"]);
        if self.text.len() > MAX_GRAMMAR_BYTES { Err(TOO_LARGE.into()) } else { Ok(name) }
    }

    pub fn rule(&mut self, body: &str) -> Result<String, Refusal> {
        let name = self.name();
        self.define(name, body)
    }

    /// A rule that is one lexeme, and so may use `&` and `~`.
    pub fn terminal(&mut self, body: &str) -> Result<String, Refusal> {
        let name = self.name().to_uppercase();
        self.define(name, body)
    }

    /// Counts a visit to a schema, which makes `bytes` of text.
    pub fn visit(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.work += WORK_PER_SCHEMA + bytes;
        if self.work > MAX_WORK { Err(TOO_LARGE.into()) } else { Ok(()) }
    }

    /// Waits for a turn in which to rewrite a pattern. Returns false if the request has had its share.
    pub fn take_rewrite(&mut self) -> bool {
        self.rewrites += 1;
        self.rewrites <= MAX_REWRITES && job::checkpoint(REWRITE_WORK).is_ok()
    }

    /// A rule for the JSON that meets `schema`, which is a part of `root`. With `only`, it has one of those types.
    pub fn value(&mut self, root: &Value, schema: &Value, only: Option<Types>) -> Result<String, Refusal> {
        let parts = [Some(schema.clone()), only.map(|types| json!({"type": types.names()}))];
        let mut whole = Schema::from_iter([("allOf".to_owned(), parts.into_iter().flatten().collect())]);
        if schema.to_string().contains("\"$ref\"") {
            let mut tool = root.as_object().cloned().unwrap_or_default();
            tool.retain(|keyword, _| !["$id", "$schema", "x-guidance"].contains(&&**keyword));
            whole.insert("$defs".into(), json!({"tool": tool}));
            point_into_tool(&mut whole);
        }
        self.rule(&spaced_json_rule(whole))
    }
}

/// Makes references start from the copy of their tool's schema.
fn point_into_tool(schema: &mut Schema) {
    if let Some(Value::String(reference)) = schema.get_mut("$ref")
        && (reference == "#" || reference.starts_with("#/"))
    {
        reference.insert_str(1, "/$defs/tool");
    }
    subschemas(schema).for_each(point_into_tool);
}

/// A schema's own `x-guidance` is replaced, because it could lift the bound on white space.
pub(super) fn json_rule(mut schema: Schema, mut options: Value) -> String {
    // The compiler makes its branches exclude each other.
    options["coerce_one_of"] = json!(true);
    schema.insert("x-guidance".into(), options);
    format!("{JSON_RULE}{}", Value::Object(schema))
}

/// A rule's body for JSON that is spaced as templates write it.
pub(super) fn spaced_json_rule(schema: Schema) -> String {
    json_rule(schema, json!({"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": false}))
}

pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// The upper bound of a repetition, as Lark and regexes write it.
pub(super) fn bound(most: Option<u32>) -> String {
    most.map(|most| most.to_string()).unwrap_or_default()
}

pub(super) fn unenforceable(keyword: &str) -> Refusal {
    format!("its {keyword} cannot be enforced there")
}
