//! OpenAI's predicted outputs: a text that the answer is likely to repeat. It is only drafted from, so it changes no answer.

use baton_request::{Failure, TokenId};
use serde::Deserialize;

use crate::fields::Fields;
use crate::model::Model;

/// A prediction is cut after this many bytes for each token of the context. That leaves about half a context of tokens,
/// and the prompt usually has the same text.
const BYTES_PER_TOKEN: usize = 2;

#[derive(Deserialize)]
struct Part {
    text: String,
}

pub(super) fn read(fields: &mut Fields, model: &Model) -> Result<Vec<TokenId>, Failure> {
    let mut prediction = fields.object("prediction")?;
    let invalid = |_| Failure::invalid("prediction", "prediction.content must be a text, or a list of text parts");
    let text: String = match prediction.peek("content") {
        Some(json) if json.starts_with('[') => {
            let parts: Option<Vec<Part>> = prediction.get("content").map_err(invalid)?;
            parts.into_iter().flatten().map(|part| part.text).collect()
        }
        Some(_) => prediction.get("content").map_err(invalid)?.unwrap_or_default(),
        None => return Ok(Vec::new()),
    };
    let context = model.card.context_length as usize;
    let mut tokens = model.encode(&text[..text.floor_char_boundary(BYTES_PER_TOKEN * context)], false)?;
    tokens.truncate(context);
    Ok(tokens)
}
