//! Which LoRA adapter a request asks for.

use baton_request::Failure;

use super::check_id;
use super::native::per_prompt;
use crate::Service;
use crate::fields::Fields;

/// A name goes into logs and KV events as it is, and after a colon in `model`.
pub fn check_adapter_name(field: &str, name: &str) -> Result<(), Failure> {
    check_id(field, name)?;
    if name.contains(':') { Err(Failure::invalid(field, format!("{field} must have no colon"))) } else { Ok(()) }
}

/// The adapter of each of so many `prompts`, which is empty for none. As in SGLang, `model` wins over `lora_path`.
pub(super) fn read(
    fields: &mut Fields,
    base: &str,
    service: &dyn Service,
    prompts: usize,
) -> Result<Vec<String>, Failure> {
    let by_path: Vec<Option<String>> = per_prompt(fields, "lora_path", prompts)?;
    let model: Option<String> = fields.peek("model").and_then(|json| serde_json::from_str(json).ok());
    let by_model = model.as_deref().filter(|&model| model != base).and_then(|model| named_by(model, base, service));
    let adapter = |by_path: Option<String>| match (by_model, by_path.unwrap_or_default()) {
        (Some(name), _) => check_adapter_name("model", name).map(|()| name.to_owned()),
        (None, name) if name.is_empty() => Ok(name),
        (None, name) => check_adapter_name("lora_path", &name).map(|()| name),
    };
    by_path.into_iter().map(adapter).collect()
}

/// Any `model` is accepted, and many have a colon. So one names an adapter only if it begins with the served name and a
/// colon, or ends with the name of one that is loaded.
fn named_by<'a>(model: &'a str, base: &str, service: &dyn Service) -> Option<&'a str> {
    let after_base = model.strip_prefix(base).and_then(|rest| rest.strip_prefix(':'));
    after_base.or_else(|| model.rsplit(':').next().filter(|&name| service.adapters().contains(name)))
}
