//! The grammar of arguments that are XML-like parameters.

use serde_json::Value;

use super::members::{self, FREE_KEY, Members};
use super::rules::{Refusal, Rules, literal};
use super::strings;
use crate::tools::{ParameterTags, Types};

/// The texts that the parser reads as values of other types, where the schema allows those.
const SCALARS: [(Types, &str); 3] = [
    (Types::NULL, "/null|None/"),
    (Types::BOOLEAN, "/true|false|True|False/"),
    (Types::NUMBER, r"/-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?/"),
];

/// A rule for the parameters of the tool whose schema is `root`, and the tag that ends them.
pub(super) fn parameters(rules: &mut Rules, tags: &ParameterTags, root: &Value) -> Result<String, Refusal> {
    let mut body = Vec::new();
    match members::of(root, members::resolve(root, root)?, "<>\"")? {
        Members::Free(schema) => body.push(parameter(rules, tags, root, FREE_KEY, schema)? + "*"),
        Members::Listed(members) => {
            for member in members {
                let rule = parameter(rules, tags, root, &literal(member.key), member.schema)?;
                body.push(rule + if member.is_required { "" } else { "?" });
            }
        }
    }
    body.push(literal(tags.ends[0]));
    rules.rule(&body.join(" "))
}

/// `key` is a lexeme.
fn parameter(
    rules: &mut Rules,
    tags: &ParameterTags,
    root: &Value,
    key: &str,
    schema: &Value,
) -> Result<String, Refusal> {
    let types = Types::of(root, schema);
    let (has_string, others) = (types.has(Types::STRING), types.without(Types::STRING));
    let closing = literal(&[tags.padding, tags.after_value, tags.space].concat());
    let opening = |rules: &mut Rules, tag: &str| {
        rules.terminal(&format!("{} {key} {}", literal(tags.before_key), literal(&[tag, tags.padding].concat())))
    };
    let mut choices = Vec::new();
    if has_string {
        let mut string = strings::ending_at(rules, root, schema, tags.after_value)?;
        if !tags.states_types() {
            string += &unlike(others);
        }
        let string = rules.terminal(&format!("({string}) {closing}"))?;
        choices.push(format!("{} {string}", opening(rules, tags.before_string)?));
    }
    if !has_string || others != Types::NONE {
        let json = rules.value(root, schema, has_string.then_some(others))?;
        choices.push(format!("{} {json} {closing}", opening(rules, tags.before_json)?));
    }
    rules.rule(&choices.join(" | "))
}

/// Constraints that keep a string from being read as one of `types`. They also end the string's lexeme where such a
/// value ends, because the lexer would otherwise follow the string and never close the value.
fn unlike(types: Types) -> String {
    let scalars = SCALARS.iter().filter(|(own, _)| types.has(*own));
    let scalars = scalars.map(|(_, scalar)| format!(r" & ~({scalar} /(?:[\n<](?s:.*))?/)"));
    let containers = ['[', '{'].into_iter().filter(|&first| types.has(Types::of_container(first)));
    scalars.chain(containers.map(|first| format!(" & ~(\"{first}\" TEXT)"))).collect()
}
