//! Who may use which route.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use baton_budget::Share;
use baton_request::ClientId;

use crate::error::ApiError;
use crate::tenants::{Caller, MAX_KEY_BYTES, MIN_KEY_BYTES};
use crate::{Tenants, body};

/// An API key. It is kept as a digest, and two digests compare in constant time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ApiKey(blake3::Hash);

impl ApiKey {
    /// A shorter key is easily guessed. It is accepted on loopback, because SGLang's launch scripts use such keys.
    pub const MIN_SAFE_LENGTH: usize = MIN_KEY_BYTES;

    /// Returns `None` unless `key` is one word of visible ASCII, which a header can carry.
    pub fn new(key: &str) -> Option<Self> {
        let is_word = (1..=MAX_KEY_BYTES).contains(&key.len()) && key.bytes().all(|byte| byte.is_ascii_graphic());
        is_word.then(|| Self(blake3::hash(key.as_bytes())))
    }
}

/// The keys that a server knows.
#[derive(Clone, Default)]
pub struct Keys {
    /// The key of clients that belong to no tenant.
    pub api: Option<ApiKey>,
    /// The tenants' keys. With these or an `api` key, only `/health`, `/metrics` and a worker's load routes need no
    /// key.
    pub tenants: Option<Arc<Tenants>>,
    /// The admin key. If there is one, only it may flush or operate.
    pub admin: Option<ApiKey>,
}

/// What a route needs of its caller. The operator has every permission but `Generate`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Permission {
    /// To generate, tokenize or probe. Every client may.
    Generate,
    /// To read status and explanations. Every client may.
    Inspect,
    /// To abort the caller's own requests. Clients that share a key, or have none, cannot be told apart and need
    /// `Flush`.
    AbortOwn,
    /// To flush the cache. Every client may, unless there is an admin key or there are tenants.
    Flush,
    /// To verify, drain, switch a role, or change what is served. Only the operator may.
    Operate,
}

/// Checks the callers of one route.
#[derive(Clone)]
pub(crate) struct AccessGuard {
    pub keys: Keys,
    pub permission: Permission,
    /// Whether only this machine can reach the server. If it has no keys either, every caller may operate it.
    pub is_local: bool,
}

impl Keys {
    /// Whether the server has no keys at all.
    pub fn is_empty(&self) -> bool {
        self.api.is_none() && self.tenants.is_none() && self.admin.is_none()
    }

    /// The kinds of key that are set, each with its flag. A worker serves only a router that has all of the worker's
    /// kinds.
    pub(crate) fn kinds(&self) -> impl Iterator<Item = (&'static str, &'static str)> + use<> {
        let kinds = [
            self.tenants.is_some().then_some(("tenants", "--tenants")),
            (self.api.is_some() || self.tenants.is_some()).then_some(("clients", "--api-key")),
            self.admin.is_some().then_some(("admin", "--admin-api-key")),
        ];
        kinds.into_iter().flatten()
    }

    /// Who has sent a request to a route that needs no key.
    pub(crate) fn observer(&self, headers: &HeaderMap) -> Caller {
        let key = key_of(headers);
        if matches(self.admin, key) { Caller::Operator } else { self.identify(key).unwrap_or(Caller::Anyone) }
    }

    fn identify(&self, key: Result<&[u8], &'static str>) -> Result<Caller, &'static str> {
        if self.api.is_none() && self.tenants.is_none() || matches(self.api, key) {
            return Ok(Caller::Anyone);
        }
        let key = key?;
        let owner = self.tenants.as_ref().and_then(|tenants| tenants.owner(key));
        owner.map(|name| Caller::Tenant(Arc::clone(name))).ok_or("the API key is not known")
    }
}

fn matches(known: Option<ApiKey>, given: Result<&[u8], &str>) -> bool {
    known.is_some_and(|ApiKey(known)| given.is_ok_and(|given| blake3::hash(given) == known))
}

impl AccessGuard {
    fn admit(&self, headers: &HeaderMap) -> Result<Caller, &'static str> {
        let (Self { keys, permission, is_local }, key) = (self, key_of(headers));
        if *permission != Permission::Generate && matches(keys.admin, key) {
            return Ok(Caller::Operator);
        }
        match (permission, keys.admin, keys.identify(key)) {
            // The caller is let in, but not as the operator, who sees across salts: a local proxy may bring any client
            // here.
            (.., caller) if *is_local && keys.is_empty() => caller,
            (Permission::Operate, None, _) => Err("this route needs a server that was started with --admin-api-key"),
            (Permission::Flush, None, _) if keys.tenants.is_some() => Err(
                "this route reaches every tenant's cache, so it needs a server that was started with --admin-api-key",
            ),
            (Permission::AbortOwn, _, Ok(tenant @ Caller::Tenant(_))) => Ok(tenant),
            (Permission::AbortOwn | Permission::Flush | Permission::Operate, Some(_), _) => {
                Err("this route needs the admin key, which the server has as its --admin-api-key")
            }
            (.., caller) => caller,
        }
    }
}

pub(crate) async fn guard(State(guard): State<AccessGuard>, mut request: Request, next: Next) -> Response {
    match guard.admit(request.headers()) {
        Ok(caller) => {
            // All of a tenant's connections share one budget. Other clients are told apart only by their connection.
            if let (Caller::Tenant(name), Some(share)) = (&caller, request.extensions_mut().get_mut::<Share>()) {
                let digest = blake3::hash(name.as_bytes());
                *share = share.budget().share(ClientId(u64::from_le_bytes(digest.as_bytes().as_chunks().0[0])));
            }
            request.extensions_mut().insert(caller);
            next.run(request).await
        }
        Err(why) => {
            metrics::counter!("baton_http_unauthorized_total").increment(1);
            body::discard(request.into_body().into_data_stream());
            ([(header::WWW_AUTHENTICATE, "Bearer")], ApiError::new(StatusCode::UNAUTHORIZED, why)).into_response()
        }
    }
}

/// The key that a request carries: in `Authorization`, or else in Anthropic's `x-api-key`.
fn key_of(headers: &HeaderMap) -> Result<&[u8], &'static str> {
    let is_bearer = headers.contains_key(header::AUTHORIZATION);
    let mut values = headers.get_all(if is_bearer { "authorization" } else { "x-api-key" }).iter();
    let missing = "this server needs an API key, sent as `Authorization: Bearer KEY` or `x-api-key: KEY`";
    let value = values.next().ok_or(missing)?;
    // A gateway that adds its header to a client's own must not let the client's win.
    if values.next().is_some() {
        return Err("the request has more than one Authorization header, or more than one x-api-key");
    }
    if !is_bearer {
        return Ok(value.as_bytes().trim_ascii());
    }
    let scheme = value.as_bytes().split_at_checked("Bearer ".len());
    let (_, key) = scheme
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer "))
        .ok_or("the Authorization header must have the form `Bearer KEY`")?;
    Ok(key.trim_ascii())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_that_other_machines_reach_has_no_operator_without_an_admin_key() {
        for is_local in [true, false] {
            let admits = |permission| {
                AccessGuard { keys: Keys::default(), permission, is_local }.admit(&HeaderMap::new()).is_ok()
            };
            assert_eq!(
                [Permission::Generate, Permission::Flush, Permission::Operate].map(admits),
                [true, true, is_local]
            );
        }
    }
}
