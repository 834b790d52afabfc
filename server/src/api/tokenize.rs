//! `/tokenize` and `/detokenize`, with the fields of both SGLang and vLLM.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use baton_request::{Failure, TokenId};
use serde_json::{Value, json};

use super::params::Input;
use super::{compute, conversation};
use crate::body;
use crate::error::ApiError;
use crate::fields::{Fields, at_most};
use crate::model::Model;
use crate::serve::Edge;
use crate::text::Detokenizer;

/// The most text that one reply may have.
const MAX_TEXT_BYTES: usize = 16 << 20;

type Answer = Result<Json<Value>, ApiError>;

pub(crate) async fn tokenize(State(edge): State<Arc<Edge>>, body: Body) -> Answer {
    answer(&edge, body, |fields, model| {
        let (lists, is_batch) = if fields.peek("messages").is_some() {
            (vec![conversation::read(fields, model)?.tokens], false)
        } else {
            let add_special_tokens = fields.get("add_special_tokens")?.unwrap_or(true);
            let encode = |input| match input {
                Input::Text(text) => model.encode(&text, add_special_tokens),
                Input::Tokens(_) => Err(Failure::invalid("prompt", "prompt must be text, or a list of texts")),
            };
            let (inputs, is_batch) = Input::read(fields, "prompt")?;
            (inputs.into_iter().map(encode).collect::<Result<_, _>>()?, is_batch)
        };
        let count = one_or_many(lists.iter().map(Vec::len), is_batch);
        Ok(json!({"tokens": one_or_many(lists, is_batch), "count": count, "max_model_len": model.card.context_length}))
    })
    .await
}

pub(crate) async fn detokenize(State(edge): State<Arc<Edge>>, body: Body) -> Answer {
    answer(&edge, body, |fields, model| {
        let skips_special = fields.get("skip_special_tokens")?.unwrap_or(true);
        let (inputs, is_batch) = Input::read(fields, "tokens")?;
        let mut bytes = 0;
        let decode = |input| match input {
            Input::Tokens(ids) => text(&ids, skips_special, model, &mut bytes),
            Input::Text(_) => Err(Failure::invalid("tokens", "tokens must be token ids, or a list of such lists")),
        };
        let text = one_or_many(inputs.into_iter().map(decode).collect::<Result<Vec<_>, _>>()?, is_batch);
        Ok(json!({"text": text, "prompt": text}))
    })
    .await
}

async fn answer(edge: &Edge, body: Body, work: fn(&mut Fields, &Model) -> Result<Value, Failure>) -> Answer {
    let body = body::read(body).await?;
    let model = edge.model.get(&*edge.service).await?;
    Ok(Json(compute(edge, body.len(), move || work(&mut Fields::of_body(&body)?, &model)).await??))
}

fn one_or_many(items: impl IntoIterator<Item: Into<Value>>, is_batch: bool) -> Value {
    let mut items = items.into_iter().map(Into::into);
    if is_batch { items.collect() } else { items.next().unwrap_or_default() }
}

/// `bytes` counts the text of the whole reply.
fn text(ids: &[TokenId], skips_special: bool, model: &Model, bytes: &mut usize) -> Result<String, Failure> {
    let (vocabulary, size) = (&model.vocabulary, model.card.vocab_size);
    if let Some(id) = ids.iter().find(|&&id| id >= size) {
        let message = format!("tokens has token id {id}, but the vocabulary has {size} tokens");
        return Err(Failure::invalid("tokens", message));
    }
    let pieces =
        ids.iter().filter(|&&id| !(skips_special && vocabulary.is_special(id))).map(|&id| vocabulary.bytes(id));
    *bytes += pieces.clone().map(<[u8]>::len).sum::<usize>();
    at_most("tokens", *bytes, MAX_TEXT_BYTES, "bytes of text")?;
    let (mut detokenizer, mut text) = (Detokenizer::new(vocabulary.strips_first_space), String::new());
    pieces.for_each(|piece| detokenizer.push(piece, &mut text));
    detokenizer.finish(&mut text);
    Ok(text)
}
