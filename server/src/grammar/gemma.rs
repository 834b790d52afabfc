//! The grammar of arguments in Gemma 4's notation.

use std::collections::HashMap;

use serde_json::Value;

use super::members::{self, ANY_KEYWORDS, ANYTHING, ARRAY_KEYWORDS, FREE_KEY, Members, OBJECT_KEYWORDS};
use super::rules::{Refusal, Rules, bound, literal, unenforceable};
use super::strings;
use crate::tools::{GEMMA_QUOTE, Types};

const CONTAINERS: Types = Types::OBJECT.or(Types::ARRAY);

/// A rule for the arguments of the tool whose schema is `root`.
pub(super) fn arguments(rules: &mut Rules, root: &Value) -> Result<String, Refusal> {
    let mut writer = Writer { rules, root, names: HashMap::new(), undefined: Vec::new() };
    let start = writer.rule_for(root, Types::OBJECT);
    while let Some((name, schema, types)) = writer.undefined.pop() {
        let body = writer.value(schema, types)?;
        writer.rules.define(name, &body)?;
    }
    Ok(start)
}

/// Each schema gets one rule, so one that refers to itself makes a recursive rule.
struct Writer<'a> {
    rules: &'a mut Rules,
    root: &'a Value,
    names: HashMap<(*const Value, Types), String>,
    undefined: Vec<(String, &'a Value, Types)>,
}

impl<'a> Writer<'a> {
    /// The name of the rule for the values that meet `schema` and have one of `types`.
    fn rule_for(&mut self, schema: &'a Value, types: Types) -> String {
        let name = self.names.entry((std::ptr::from_ref(schema), types)).or_insert_with(|| {
            let name = self.rules.name();
            self.undefined.push((name.clone(), schema, types));
            name
        });
        name.clone()
    }

    fn value(&mut self, schema: &'a Value, wanted: Types) -> Result<String, Refusal> {
        self.rules.visit(0)?;
        let allowed = Types::of(self.root, schema);
        let (types, mut choices) = (allowed.and(wanted), Vec::new());
        if types.has(Types::STRING) {
            let (quote, string) =
                (literal(GEMMA_QUOTE), strings::ending_at(self.rules, self.root, schema, GEMMA_QUOTE)?);
            choices.push(self.rules.terminal(&format!("{quote} ({string}) {quote}"))?);
        }
        let scalars = types.without(Types::STRING.or(CONTAINERS));
        if scalars != Types::NONE {
            choices.push(self.rules.value(self.root, schema, (scalars != allowed).then_some(scalars))?);
        }
        if types.has(CONTAINERS) {
            choices.extend(self.containers(members::resolve(self.root, schema)?, types.and(CONTAINERS))?);
        }
        if choices.is_empty() { Err("no value meets one of its schemas".into()) } else { Ok(choices.join(" | ")) }
    }

    fn containers(&mut self, schema: &'a Value, types: Types) -> Result<Vec<String>, Refusal> {
        if let Some(keyword) = ["anyOf", "oneOf"].into_iter().find(|keyword| schema.get(keyword).is_some()) {
            members::allow_only(schema, &[ANY_KEYWORDS, OBJECT_KEYWORDS, ARRAY_KEYWORDS], keyword)?;
            self.rules.visit(16 * schema[keyword].as_array().map_or(0, Vec::len))?;
            let branches = members::branches(self.root, schema, keyword, types)?;
            return Ok(branches.into_iter().map(|branch| self.rule_for(branch, types)).collect());
        }
        let object = types.has(Types::OBJECT).then(|| self.object(schema));
        object.into_iter().chain(types.has(Types::ARRAY).then(|| self.array(schema))).collect()
    }

    fn object(&mut self, schema: &'a Value) -> Result<String, Refusal> {
        let mut members = match members::of(self.root, schema, "<>\"{}[]:,")? {
            Members::Listed(members) => members,
            Members::Free(schema) => {
                let member = format!("{FREE_KEY} \":\" {}", self.rule_for(schema, Types::ALL));
                return Ok(format!("\"{{\" ({member} (\",\" {member})*)? \"}}\""));
            }
        };
        // The template sorts the keys of earlier calls, so that is the order which the model knows.
        members.sort_by_cached_key(|member| member.key.to_lowercase());
        // The members from one on: as the first of their object, and after another.
        let (mut first, mut later) = (literal(""), literal(""));
        for member in members.into_iter().rev() {
            let own = format!("{} {}", literal(&format!("{}:", member.key)), self.rule_for(member.schema, Types::ALL));
            let (skipped, optional) =
                if member.is_required { (String::new(), "") } else { (format!(" | {first}"), "?") };
            first = self.rules.rule(&format!("{own} {later}{skipped}"))?;
            later = self.rules.rule(&format!("(\",\" {own}){optional} {later}"))?;
        }
        Ok(format!("\"{{\" {first} \"}}\""))
    }

    fn array(&mut self, schema: &'a Value) -> Result<String, Refusal> {
        members::allow_only(schema, &[ANY_KEYWORDS, ARRAY_KEYWORDS], "items minItems maxItems")?;
        let items = schema.get("items").unwrap_or(&ANYTHING);
        let [least, most] = ["minItems", "maxItems"].map(|keyword| schema[keyword].as_f64().map(|count| count as u32));
        let least = least.unwrap_or(0);
        if items.is_array() || most.is_some_and(|most| most < least) {
            return Err(unenforceable(if items.is_array() { "list of items" } else { "maxItems" }));
        }
        if most == Some(0) {
            return Ok("\"[\" \"]\"".into());
        }
        let more = match most.map(|most| most - 1) {
            Some(0) => String::new(),
            most => {
                format!("(\",\" {}){{{},{}}}", self.rule_for(items, Types::ALL), least.saturating_sub(1), bound(most))
            }
        };
        Ok(format!("\"[\" ({} {more}){} \"]\"", self.rule_for(items, Types::ALL), if least == 0 { "?" } else { "" }))
    }
}
