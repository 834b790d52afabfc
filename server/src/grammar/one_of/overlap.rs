//! Whether some value may meet several schemas at once. "No" is a proof, and any doubt is "yes".

use llguidance::api::ParserLimits;
use llguidance::{GrammarBuilder, JsonCompileOptions};
use serde_json::{Value, json};

use super::document::{All, Document, required, unions};
use crate::grammar::values::{KINDS, are_equal, kind_of, types};

/// The limits on one overlap test: combinations of schemas, and levels within a value.
const MAX_STEPS: usize = 2000;
const MAX_DEPTH: usize = 8;
/// How many of an array's first items are compared. A tagged tuple has its tag among them.
const MAX_ITEMS: u64 = 8;
const STRING_KEYWORDS: [&str; 4] = ["pattern", "format", "minLength", "maxLength"];
const NUMBER_KEYWORDS: [&str; 5] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];

static CONSTANTS: [Value; 3] = [Value::Bool(true), Value::Bool(false), Value::Null];

impl Document<'_> {
    pub(super) fn may_hold(&self, all: &[&Value], kind: &str) -> bool {
        Search { document: self, steps: 0 }.with_unions(all, 0, kind, 0)
    }

    /// The values of `kind` that every list among `parts` has, if they are few enough to list.
    pub(super) fn values<'b>(&self, parts: &[&'b Value], kind: &str) -> Option<Vec<&'b Value>> {
        let lists: Vec<&[Value]> = parts.iter().flat_map(|part| self.listed(part)).collect();
        let shortest = lists.iter().copied().min_by_key(|list| list.len());
        let candidates = shortest.or(["boolean", "null"].contains(&kind).then_some(&CONSTANTS))?;
        let others = || lists.iter().filter(|list| !std::ptr::eq(**list, candidates));
        let is_common = |value: &&Value| others().all(|list| list.iter().any(|other| are_equal(value, other)));
        Some(candidates.iter().filter(|value| kind_of(value) == kind).filter(is_common).collect())
    }
}

struct Search<'a> {
    document: &'a Document<'a>,
    steps: usize,
}

impl Search<'_> {
    /// The last `chosen` of `all` are a branch of each of the first `chosen` unions.
    fn with_unions(&mut self, all: &[&Value], chosen: usize, kind: &str, depth: usize) -> bool {
        self.steps += 1;
        if self.steps > MAX_STEPS || depth > MAX_DEPTH {
            return true;
        }
        let Some(parts) = self.document.flatten(all) else { return false };
        self.without_unions(&parts, kind, depth)
            && unions(&parts).get(chosen).is_none_or(|branches| {
                // A union needs no search if one of its branches is already among the schemas.
                let given =
                    all.iter().chain(&parts).find(|part| branches.as_ptr_range().contains(&std::ptr::from_ref(**part)));
                let branches = given.map_or(*branches, |branch| std::slice::from_ref(*branch));
                branches.iter().any(|branch| self.with_unions(&[all, &[branch]].concat(), chosen + 1, kind, depth))
            })
    }

    fn any_kind(&mut self, all: &[&Value], depth: usize) -> bool {
        all.is_empty() || KINDS.iter().any(|kind| self.with_unions(all, 0, kind, depth))
    }

    fn without_unions(&mut self, parts: &[&Value], kind: &str, depth: usize) -> bool {
        let allows = |name| parts.iter().all(|part| types(part).is_none_or(|types| types.contains(&name)));
        let is_whole = kind == "number" && !allows("number");
        let allows_whole =
            |part: &&Value| types(part).is_none_or(|it| it.contains(&"integer") || it.contains(&"number"));
        if !(allows(kind) || is_whole && parts.iter().all(allows_whole)) {
            return false;
        }
        let values = self.document.values(parts, kind);
        let counts = |keyword| parts.iter().filter_map(move |part: &&Value| part[keyword].as_u64());
        match kind {
            _ if values.as_ref().is_some_and(Vec::is_empty) => false,
            "object" => required(parts).into_iter().all(|name| self.any_kind(&property(parts, name), depth + 1)),
            "array" => {
                let least = counts("minItems").max().unwrap_or(0);
                counts("maxItems").all(|most| least <= most)
                    && (0..least.min(MAX_ITEMS))
                        .all(|index| self.any_kind(&self.document.item(parts, index as usize), depth + 1))
            }
            "string" => scalar_may_hold(parts, "string", &STRING_KEYWORDS, values),
            "number" => scalar_may_hold(parts, if is_whole { "integer" } else { "number" }, &NUMBER_KEYWORDS, values),
            _ => true,
        }
    }
}

/// What surely applies to an object's property `name`.
pub(super) fn property<'b>(parts: &[&'b Value], name: &str) -> All<'b> {
    let of = |part: &&'b Value| {
        let mut patterns = part["patternProperties"].as_object().into_iter().flatten();
        let may_match = |(pattern, _)| is_satisfiable(json!({"enum": [name], "pattern": pattern}));
        part["properties"].get(name).or_else(|| part.get("additionalProperties").filter(|_| !patterns.any(may_match)))
    };
    parts.iter().filter_map(of).collect()
}

fn scalar_may_hold(parts: &[&Value], name: &str, keywords: &[&str], values: Option<Vec<&Value>>) -> bool {
    let own = |part: &&Value| {
        let present: Vec<_> = keywords.iter().filter_map(|&it| Some((it, part.get(it)?.clone()))).collect();
        (!present.is_empty()).then(|| Value::from_iter(present))
    };
    let mut all: Vec<Value> = parts.iter().filter_map(own).collect();
    if all.is_empty() && (name != "integer" || values.is_none()) {
        return true;
    }
    all.extend(values.map(|values| json!({"enum": values})));
    is_satisfiable(json!({"type": name, "allOf": all}))
}

/// llguidance knows when patterns, formats and ranges exclude each other.
fn is_satisfiable(schema: Value) -> bool {
    let compiled =
        JsonCompileOptions::default().json_to_llg(GrammarBuilder::new(None, ParserLimits::default()), schema);
    !compiled.is_err_and(|error| format!("{error:#}").contains("Unsatisfiable schema"))
}
