//! Who may use the routes that concern the whole server, and not one tenant.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;

use crate::tenants::{self, bearer, check_key, unauthorized};
use crate::{TenantError, Tenants};

/// The operator's API key. It is kept as a digest, and two digests compare in constant time.
#[derive(Clone, Copy, Debug)]
pub struct AdminKey(blake3::Hash);

impl AdminKey {
    /// It must have the form of a tenant's key.
    pub fn new(key: &str) -> Result<Self, TenantError> {
        check_key(key).map(|()| Self(blake3::hash(key.as_bytes())))
    }
}

/// What a route lets its caller do. The admin key gives every right, and a server with no keys gives them to all.
#[derive(Clone, Copy)]
pub(crate) enum Right {
    /// Whoever may generate has it.
    Look,
    /// The same, unless there is an admin key.
    Tidy,
    /// No tenant has it.
    Operate,
}

pub(crate) async fn guard(
    State((right, key, tenants)): State<(Right, Option<AdminKey>, Option<Arc<Tenants>>)>,
    request: Request,
    next: Next,
) -> Response {
    let given = bearer(request.headers()).ok().map(blake3::hash);
    match (right, key) {
        (_, Some(AdminKey(key))) if given == Some(key) => next.run(request).await,
        (Right::Tidy | Right::Operate, Some(_)) => unauthorized(request, "this route needs the --admin-api-key"),
        (Right::Operate, None) if tenants.is_some() => {
            unauthorized(request, "no tenant may use this route; start the server with --admin-api-key")
        }
        _ => tenants::guard(State(tenants), request, next).await,
    }
}
