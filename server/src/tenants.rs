//! Who is calling, and which namespaces are theirs.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use baton_request::{Failure, Namespace};

use crate::TenantLimits;

const MAX_NAME_BYTES: usize = 64;
pub(crate) const MIN_KEY_BYTES: usize = 16;
pub(crate) const MAX_KEY_BYTES: usize = 512;

/// API keys, the tenant that each belongs to, and the tenants' limits.
pub struct Tenants {
    /// Keys are kept and looked up only as digests under this secret, so the time that a look-up takes says nothing
    /// about how close a guess came.
    secret: [u8; 32],
    names: HashMap<blake3::Hash, Arc<str>>,
    /// It has every tenant.
    limits: HashMap<Arc<str>, TenantLimits>,
}

/// Why a key was not added. It quotes neither part, because either may be a key in the wrong place.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TenantError {
    /// The tenant's name is at fault.
    #[error("a tenant's name has 1 to {MAX_NAME_BYTES} ASCII letters, digits or characters of . _ - @")]
    Name,
    /// The key is too short or too long.
    #[error(
        "a key has {MIN_KEY_BYTES} to {MAX_KEY_BYTES} characters and follows the tenant's name; \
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

/// An empty table, which lets nobody in.
impl Default for Tenants {
    fn default() -> Self {
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).expect("the system has a source of randomness");
        Self { secret, names: HashMap::new(), limits: HashMap::new() }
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
        self.limits.entry(Arc::clone(slot.insert(name.into()))).or_default();
        Ok(())
    }

    /// The name of the tenant that has `key`.
    pub fn owner(&self, key: &[u8]) -> Option<&Arc<str>> {
        self.names.get(&blake3::keyed_hash(&self.secret, key))
    }

    /// Every tenant's name and limits.
    pub fn limits(&self) -> impl Iterator<Item = (&Arc<str>, &TenantLimits)> {
        self.limits.iter()
    }

    /// Gives each tenant the limits that `of` has for its name.
    pub fn set_limits(&mut self, of: impl Fn(&str) -> TenantLimits) {
        self.limits.iter_mut().for_each(|(name, limits)| *limits = of(name));
    }
}

fn made_of(text: &str, marks: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}

fn check_key(key: &str) -> Result<(), TenantError> {
    if !made_of(key, "-._~+/=") {
        return Err(TenantError::KeyCharacter);
    }
    (MIN_KEY_BYTES..=MAX_KEY_BYTES).contains(&key.len()).then_some(()).ok_or(TenantError::KeyLength)
}

/// Whose request it is. Only a route's guard makes one, so a handler that needs it cannot be left unguarded.
#[derive(Clone, PartialEq)]
pub(crate) enum Caller {
    /// A client that belongs to no tenant.
    Anyone,
    Tenant(Arc<str>),
    /// A caller with the admin key. It never occurs on a route that generates.
    Operator,
}

impl Caller {
    /// Whether it may see and abort the requests of `other`.
    pub fn owns(&self, other: &Self) -> bool {
        *self == Self::Operator || self == other
    }

    /// Turns the namespace that a request asked for into the one that it gets.
    pub fn confine(&self, namespace: &mut Namespace) -> Result<(), Failure> {
        match self {
            Self::Tenant(name) => namespace.confine_to(name),
            _ if namespace.tenant().is_some() => {
                return Err(Failure::invalid("cache_salt", "cache_salt starts with a prefix that is kept for tenants"));
            }
            _ => {}
        }
        Ok(())
    }
}
