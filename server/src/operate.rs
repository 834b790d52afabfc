//! The routes that drain workers and switch their roles.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::{Extension, Json};
use baton_budget::Share;
use baton_request::Failure;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::fields::Fields;
use crate::serve::Edge;
use crate::{Role, body};

/// A change to what a worker takes on. Work in progress goes on under any of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operation {
    /// Take no new work.
    Drain,
    /// Take work again.
    Undrain,
    /// Serve in this role.
    Switch(Role),
}

/// A worker that an [`Operation`] has reached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Operated {
    /// As in its status.
    pub url: String,
    /// Before.
    pub old_role: Role,
    /// After.
    pub new_role: Role,
    /// After.
    pub draining: bool,
}

pub(crate) async fn drain(
    State(edge): State<Arc<Edge>>,
    Extension(share): Extension<Share>,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let read = |fields: &mut Fields| Ok(if fields.flag("undo")? { Operation::Undrain } else { Operation::Drain });
    Ok(Json(json!({"workers": run(&edge, &share, body, read).await?})))
}

/// The route and the first four fields of its reply are SGLang's.
pub(crate) async fn switch_role(
    State(edge): State<Arc<Edge>>,
    Extension(share): Extension<Share>,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let read = |fields: &mut Fields| {
        fields.refuse(&["prepare_only"])?;
        // SGLang's. In either role, graphs are captured at the first step of each size.
        fields.tree("decode_cuda_graph_bs")?;
        fields.tree("decode_cuda_graph_memory_gb")?;
        let missing = || Failure::invalid("new_role", "new_role must be \"prefill\" or \"decode\"");
        fields.get("new_role")?.map(Operation::Switch).ok_or_else(missing)
    };
    let workers = run(&edge, &share, body, read).await?;
    let (old_role, new_role) = workers.first().map(|first| (first.old_role, first.new_role)).unzip();
    Ok(Json(json!({"success": true, "message": "", "old_role": old_role, "new_role": new_role, "workers": workers})))
}

async fn run(
    edge: &Edge,
    share: &Share,
    body: Body,
    read: impl FnOnce(&mut Fields) -> Result<Operation, Failure>,
) -> Result<Vec<Operated>, ApiError> {
    let body = body::read(body, share).await?;
    let mut fields = if body.trim_ascii().is_empty() { Fields::default() } else { Fields::of_body(&body)? };
    let (operation, worker) = (read(&mut fields)?, fields.get::<String>("worker")?);
    // A misspelt `worker` must not mean all of them.
    fields.refuse_unknown("the body")?;
    Ok(edge.service.operate(operation, worker.as_deref()).await?)
}
