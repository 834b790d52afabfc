//! Narrows a schema where llguidance would allow a text that a validator refuses.

use serde_json::{Value, json};

use super::schema::{Schema, add_constraints, subschemas};

/// llguidance has a 29th of February in every year, a year 0, and a 60th second in every minute.
pub(super) const DATE: &str = concat!(
    "(?:(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])-(?:(?:0[13-9]|1[0-2])-[0-9]{2}|02-(?:[01][0-9]|2[0-8]))",
    "|(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)-02-29)",
);
const TIME: &str = "[0-9]{2}:[0-9]{2}:[0-5]";
const MAX_HOSTNAME_CHARACTERS: usize = 253;
/// JSON's escapes other than `\u`.
const PLAIN_ESCAPES: &str = r#"nrbtf\""#;

/// Closes llguidance's gaps in `schema`, which is the root schema of one Lark rule.
pub(super) fn close(schema: &mut Value) {
    // Under a name such as `"\u0061"`, an additional property would replace a listed one, with any value.
    if !schema.as_object_mut().is_some_and(spells_control_characters) {
        schema["x-guidance"]["json_allowed_escapes"] = PLAIN_ESCAPES.into();
    }
    schema.as_object_mut().into_iter().for_each(narrow_formats);
}

/// Whether a `const` or an `enum` has a control character, which only `\u` can spell.
fn spells_control_characters(schema: &mut Schema) -> bool {
    let has_any =
        |value: &Value| value.to_string().replace(r"\\", "").contains(r"\u") || value.to_string().contains('\x7f');
    ["const", "enum"].into_iter().filter_map(|keyword| schema.get(keyword)).any(has_any)
        || subschemas(schema).any(spells_control_characters)
}

fn narrow_formats(schema: &mut Schema) {
    subschemas(schema).for_each(narrow_formats);
    let constraint = match schema.get("format").and_then(Value::as_str) {
        Some("date") => json!({"pattern": format!("^{DATE}$")}),
        Some("time") => json!({"pattern": format!("^{TIME}")}),
        Some("date-time") => json!({"pattern": format!("^{DATE}[tT]{TIME}")}),
        Some("hostname") => json!({"maxLength": MAX_HOSTNAME_CHARACTERS}),
        _ => return,
    };
    add_constraints(schema, vec![constraint]);
}

/// Whether a `minProperties` depends on names that the schema does not list. That cannot be enforced: an answer could
/// repeat such a name, and a validator would count it once.
pub(super) fn counts_free_names(schema: &mut Schema) -> bool {
    let required = schema.get("required").and_then(Value::as_array).map_or(0, Vec::len) as u64;
    schema.get("minProperties").and_then(Value::as_u64).is_some_and(|least| least > required + 1)
        || subschemas(schema).any(counts_free_names)
}
