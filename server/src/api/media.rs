//! Refuses images, audio and video by name, wherever a request has them.

use baton_request::Failure;
use serde_json::Value;

use crate::fields::{Fields, parse_tree, shorten};

pub(super) const TEXT_ONLY: &str = "only text is supported, not images, audio or video";
/// The fields of a request, a prompt, a message or a content part in which other servers take media.
const FIELDS: &str = "image image_url image_data image_embeds images audio audio_url audio_data input_audio \
    video video_url video_data input_video videos multi_modal_data multimodal_data";

/// Refuses media among a request's fields, and in a prompt that is not text or token ids.
pub(super) fn refuse(fields: &mut Fields) -> Result<(), Failure> {
    for name in FIELDS.split(' ') {
        fields.refuse(&[name]).map_err(|_| Failure::invalid(name, format!("{name} is given, but {TEXT_ONLY}")))?;
    }
    for name in ["prompt", "text"] {
        let has_objects = |json: &&str| json.trim_start_matches(['[', ' ', '\t', '\r', '\n']).starts_with('{');
        let Some(json) = fields.peek(name).filter(has_objects) else { continue };
        if let Some(medium) = find(&parse_tree(name, json)?) {
            return Err(Failure::invalid(name, format!("{name} has {medium:?}, but {TEXT_ONLY}")));
        }
    }
    Ok(())
}

/// The type or the field that makes `value` more than text. It is a message, a content part or a list of either.
pub(super) fn find(value: &Value) -> Option<&str> {
    if let Value::Array(items) = value {
        return items.iter().find_map(find);
    }
    let is_medium = |kind: &&str| ["image", "audio", "video"].iter().any(|medium| kind.contains(medium));
    let is_given = |name: &&str| match &value[*name] {
        Value::Null => false,
        Value::Array(items) => !items.is_empty(),
        _ => true,
    };
    let own = value["type"].as_str().filter(is_medium).map(shorten).or_else(|| FIELDS.split(' ').find(is_given));
    own.or_else(|| find(value.get("content")?))
}
