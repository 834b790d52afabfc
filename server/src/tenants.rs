//! Who is calling, and which namespaces are theirs.
//!
//! A tenant's salt is `PREFIX`, its name, `SEPARATOR`, and then the request's own salt. No name holds the separator,
//! so the salt gives back both parts, and no request's own salt may start with the prefix unless it is wrapped so.
//! Pages in L3 are filed under these salts: the encoding must never change.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use baton_request::{Failure, Namespace};

use crate::body;
use crate::error::ApiError;

const PREFIX: &str = "\u{1f}baton-tenant\u{1f}";
const SEPARATOR: char = '\u{1f}';
const MAX_NAME_BYTES: usize = 64;
const MIN_KEY_BYTES: usize = 16;
const MAX_KEY_BYTES: usize = 512;

/// API keys, and the tenant that each belongs to.
pub struct Tenants {
    /// Keys are kept and looked up only as digests under this secret, so the time that a look-up takes says nothing
    /// about how close a guess came.
    secret: [u8; 32],
    names: HashMap<blake3::Hash, Arc<str>>,
}

/// Why a key was not added. It quotes neither part, because either may be a key in the wrong place.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TenantError {
    /// The tenant's name is at fault.
    #[error("a tenant's name has 1 to {MAX_NAME_BYTES} ASCII letters, digits or characters of . _ - @")]
    Name,
    /// The key is too short or too long.
    #[error(
        "a key has {MIN_KEY_BYTES} to {MAX_KEY_BYTES} characters and, in a file, follows the tenant's name; \
         `openssl rand -hex 32` makes a good one"
    )]
    KeyLength,
    /// The key is not a bearer token.
    #[error("a key has only ASCII letters, digits and characters of - . _ ~ + / =")]
    KeyCharacter,
    /// The key has been added before.
    #[error("the key is given twice")]
    Duplicate,
}

/// With no keys, so it lets nobody in.
impl Default for Tenants {
    fn default() -> Self {
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).expect("the system has a source of randomness");
        Self { secret, names: HashMap::new() }
    }
}

impl Tenants {
    /// Gives `key` to the tenant called `name`. A tenant's namespace depends on its name alone.
    pub fn add(&mut self, name: &str, key: &str) -> Result<(), TenantError> {
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !made_of(name, "._-@") {
            return Err(TenantError::Name);
        }
        check_key(key)?;
        let Entry::Vacant(slot) = self.names.entry(blake3::keyed_hash(&self.secret, key.as_bytes())) else {
            return Err(TenantError::Duplicate);
        };
        slot.insert(name.into());
        Ok(())
    }

    /// The name of the tenant that has `key`.
    pub fn owner(&self, key: &[u8]) -> Option<&Arc<str>> {
        self.names.get(&blake3::keyed_hash(&self.secret, key))
    }

    fn identify(&self, headers: &HeaderMap) -> Result<Caller, &'static str> {
        let owner = self.owner(bearer(headers)?);
        owner.map(|name| Caller::Tenant(Arc::clone(name))).ok_or("the API key is not known")
    }
}

fn made_of(text: &str, marks: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}

pub(crate) fn check_key(key: &str) -> Result<(), TenantError> {
    if !made_of(key, "-._~+/=") {
        return Err(TenantError::KeyCharacter);
    }
    (MIN_KEY_BYTES..=MAX_KEY_BYTES).contains(&key.len()).then_some(()).ok_or(TenantError::KeyLength)
}

/// The key that a request carries.
pub(crate) fn bearer(headers: &HeaderMap) -> Result<&[u8], &'static str> {
    let mut values = headers.get_all(header::AUTHORIZATION).iter();
    let value = values.next().ok_or("this server needs an API key, sent as `Authorization: Bearer KEY`")?;
    // A gateway that adds its header to a client's own must not let the client's win.
    if values.next().is_some() {
        return Err("the request has more than one Authorization header");
    }
    let scheme = value.as_bytes().split_at_checked("Bearer ".len());
    let (_, key) = scheme
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer "))
        .ok_or("the Authorization header must have the form `Bearer KEY`")?;
    Ok(key.trim_ascii())
}

/// Whose request it is. Only [`guard`] makes one, so a handler that needs it cannot be left unguarded.
#[derive(Clone)]
pub(crate) enum Caller {
    /// The server has no tenants.
    Anyone,
    Tenant(Arc<str>),
}

impl Caller {
    /// Turns the namespace that a request asked for into the one that it gets.
    pub fn confine(&self, Namespace { cache_salt, .. }: &mut Namespace) -> Result<(), Failure> {
        match self {
            Self::Tenant(name) => *cache_salt = format!("{PREFIX}{name}{SEPARATOR}{cache_salt}"),
            Self::Anyone if cache_salt.starts_with(PREFIX) => {
                return Err(Failure::invalid("cache_salt", "cache_salt starts with a prefix that is kept for tenants"));
            }
            Self::Anyone => {}
        }
        Ok(())
    }
}

pub(crate) async fn guard(State(tenants): State<Option<Arc<Tenants>>>, mut request: Request, next: Next) -> Response {
    match tenants.map_or(Ok(Caller::Anyone), |tenants| tenants.identify(request.headers())) {
        Ok(caller) => {
            request.extensions_mut().insert(caller);
            next.run(request).await
        }
        Err(why) => unauthorized(request, why),
    }
}

pub(crate) fn unauthorized(request: Request, why: &str) -> Response {
    metrics::counter!("baton_http_unauthorized_total").increment(1);
    body::discard(request.into_body().into_data_stream());
    ([(header::WWW_AUTHENTICATE, "Bearer")], ApiError::new(StatusCode::UNAUTHORIZED, why)).into_response()
}
