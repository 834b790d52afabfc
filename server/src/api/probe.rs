//! `/probe`: a prompt is read as the routes that generate would read it, and then only looked up.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::{Extension, Json};
use baton_budget::Share;
use baton_request::{Failure, Request, Stop};

use super::params::namespace;
use super::{adapters, conversation, media, rename_prompt, run_off_thread};
use crate::error::ApiError;
use crate::fields::Fields;
use crate::frontend::Frontend;
use crate::model::Model;
use crate::tenants::Caller;
use crate::{ClusterProbe, Service, body};

pub(crate) async fn probe(
    State(frontend): State<Arc<Frontend>>,
    Extension(caller): Extension<Caller>,
    Extension(share): Extension<Share>,
    body: Body,
) -> Result<Json<ClusterProbe>, ApiError> {
    let body = body::read(body, &share).await?;
    let model = frontend.model.get(&*frontend.service).await?;
    let service = Arc::clone(&frontend.service);
    let Request { prompt, namespace, .. } =
        run_off_thread(&share, body.len(), move || read(&body, &model, &caller, &*service)).await??;
    let prompt_tokens = prompt.len();
    Ok(Json(ClusterProbe { prompt_tokens, workers: frontend.service.probe(prompt, namespace).await? }))
}

fn read(body: &[u8], model: &Model, caller: &Caller, service: &dyn Service) -> Result<Request, Failure> {
    let mut fields = Fields::of_body(body)?;
    media::refuse(&mut fields)?;
    let mut namespace = namespace(fields.get("cache_salt")?, fields.get("extra_key")?)?;
    caller.confine(&mut namespace)?;
    namespace.adapter = adapters::read(&mut fields, &model.card.name, service, 1)?.remove(0);
    let mut given = ["text", "input_ids", "messages"].into_iter().filter(|name| fields.peek(name).is_some());
    let (Some(name), None) = (given.next(), given.next()) else {
        return Err(Failure::invalid("text", "give one of text, input_ids and messages"));
    };
    let prompt = match name {
        "text" => model.encode(&fields.get::<String>(name)?.unwrap_or_default(), true),
        "input_ids" => fields.get(name).map(Option::unwrap_or_default),
        _ => conversation::read(&mut fields, model).map(|conversation| conversation.tokens),
    };
    let checked = prompt.and_then(|prompt| {
        let stop = Stop { max_tokens: Some(0), ..Stop::default() };
        let request = Request { prompt, namespace, stop, ..Request::default() };
        request.validate(model.card.vocab_size, model.card.context_length).map(|()| request)
    });
    checked.map_err(|failure| rename_prompt(failure, name))
}
