//! The routes that name a request by its id.

use std::collections::HashMap;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::{StatusCode, Uri};
use axum::{Extension, Json};
use baton_budget::Share;
use baton_request::Failure;

use super::run_off_thread;
use crate::error::ApiError;
use crate::fields::{Fields, shorten};
use crate::frontend::Frontend;
use crate::tenants::Caller;
use crate::{Explanation, body};

pub(crate) async fn explain(
    State(frontend): State<Arc<Frontend>>,
    Extension(caller): Extension<Caller>,
    uri: Uri,
) -> Result<Json<Explanation>, ApiError> {
    let id = Query::<HashMap<String, String>>::try_from_uri(&uri).ok().and_then(|mut query| query.0.remove("id"));
    let id = id.ok_or_else(|| Failure::invalid("id", "name the request, as in /explain?id=ID"))?;
    let prompts = frontend.journal.explain(&caller, &id);
    if prompts.is_empty() {
        let message = format!(
            "no recent request of yours has the id {:?}; only the server that a request was sent to knows it",
            shorten(&id)
        );
        return Err(ApiError::new(StatusCode::NOT_FOUND, message));
    }
    Ok(Json(Explanation { prompts }))
}

/// As in SGLang, `rid` is a prefix, and naming no request is not an error.
pub(crate) async fn abort(
    State(frontend): State<Arc<Frontend>>,
    Extension(caller): Extension<Caller>,
    Extension(share): Extension<Share>,
    body: Body,
) -> Result<(), ApiError> {
    let body = body::read(body, &share).await?;
    let prefix = run_off_thread(&share, body.len(), move || read_prefix(&body)).await??;
    frontend.journal.abort(&caller, &prefix);
    Ok(())
}

fn read_prefix(body: &[u8]) -> Result<String, Failure> {
    let mut fields = Fields::of_body(body)?;
    match (fields.flag("abort_all")?, fields.get::<String>("rid")?) {
        (true, _) => Ok(String::new()),
        (false, Some(rid)) if !rid.is_empty() => Ok(rid),
        _ => Err(Failure::invalid("rid", "give a rid, or abort_all")),
    }
}
