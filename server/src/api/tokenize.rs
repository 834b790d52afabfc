//! `/tokenize` and `/detokenize`, with the fields of both SGLang and vLLM.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use baton_budget::{MemoryPool, Share, job};
use baton_request::{Failure, TokenId};
use serde::Serialize;

use super::params::Input;
use super::{conversation, media, output, run_off_thread};
use crate::body;
use crate::error::ApiError;
use crate::fields::{Fields, at_most};
use crate::frontend::Frontend;
use crate::model::Model;
use crate::text::Detokenizer;

/// The most text that one reply may have.
const MAX_TEXT_BYTES: usize = 16 << 20;

type Answer = Result<Response, ApiError>;
/// A reply, and its size in memory.
type ReplyAndSize<T> = Result<(T, usize), Failure>;

#[derive(Serialize)]
struct Tokens {
    tokens: OneOrMany<Vec<TokenId>>,
    count: OneOrMany<usize>,
    max_model_len: u32,
}

#[derive(Serialize)]
struct Texts {
    text: Arc<OneOrMany<String>>,
    prompt: Arc<OneOrMany<String>>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T: Default> OneOrMany<T> {
    fn new(mut items: Vec<T>, is_batch: bool) -> Self {
        if is_batch { Self::Many(items) } else { Self::One(items.pop().unwrap_or_default()) }
    }
}

pub(crate) async fn tokenize(
    State(frontend): State<Arc<Frontend>>,
    Extension(share): Extension<Share>,
    body: Body,
) -> Answer {
    answer(&frontend, &share, body, |fields, model| {
        media::refuse(fields)?;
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
        let counts: Vec<usize> = lists.iter().map(Vec::len).collect();
        let bytes = counts.iter().sum::<usize>() * size_of::<TokenId>();
        let (tokens, count) = (OneOrMany::new(lists, is_batch), OneOrMany::new(counts, is_batch));
        Ok((Tokens { tokens, count, max_model_len: model.card.context_length }, bytes))
    })
    .await
}

pub(crate) async fn detokenize(
    State(frontend): State<Arc<Frontend>>,
    Extension(share): Extension<Share>,
    body: Body,
) -> Answer {
    answer(&frontend, &share, body, |fields, model| {
        let skips_special = fields.get("skip_special_tokens")?.unwrap_or(true);
        let (inputs, is_batch) = Input::read(fields, "tokens")?;
        let mut bytes = 0;
        let decode = |input| match input {
            Input::Tokens(ids) => text(&ids, skips_special, model, &mut bytes),
            Input::Text(_) => Err(Failure::invalid("tokens", "tokens must be token ids, or a list of such lists")),
        };
        let text = Arc::new(OneOrMany::new(inputs.into_iter().map(decode).collect::<Result<_, _>>()?, is_batch));
        Ok((Texts { prompt: Arc::clone(&text), text }, bytes))
    })
    .await
}

async fn answer<T: Serialize + Send + 'static>(
    frontend: &Frontend,
    share: &Share,
    body: Body,
    work: fn(&mut Fields, &Model) -> ReplyAndSize<T>,
) -> Answer {
    let body = body::read(body, share).await?;
    let model = frontend.model.get(&*frontend.service).await?;
    let (reply, bytes) =
        run_off_thread(share, body.len(), move || work(&mut Fields::of_body(&body)?, &model)).await??;
    let memory = share.hold(MemoryPool::Replies);
    memory.grow(bytes)?;
    Ok(output::respond(share, 2 * bytes, move |out| {
        let _memory = memory;
        Ok(serde_json::to_writer(out, &reply)?)
    }))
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
    let own_bytes = pieces.clone().map(<[u8]>::len).sum();
    *bytes += own_bytes;
    at_most("tokens", *bytes, MAX_TEXT_BYTES, "bytes of text")?;
    job::checkpoint(job::Work::json(own_bytes))?;
    let (mut detokenizer, mut text) = (Detokenizer::new(vocabulary.strips_first_space), String::new());
    pieces.for_each(|piece| detokenizer.push(piece, &mut text));
    detokenizer.finish(&mut text);
    Ok(text)
}
