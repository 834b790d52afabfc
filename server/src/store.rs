//! The responses that a worker keeps in memory for `previous_response_id`.
//!
//! A key is made from the tenant and the response's id, so no tenant can name another's response. When the store is
//! full, the tenant that holds the most loses the response that it used least recently.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

use bytes::Bytes;
use serde::Deserialize;

use crate::rendezvous::rendezvous_rank;
use crate::tenants::Caller;

/// Roughly what a record's key and its entries in the maps take.
const ENTRY_BYTES: usize = 512;

/// A stored response and the conversation that led to it, as JSON.
pub type ResponseRecord = Bytes;

/// Names one tenant's response, without showing either.
#[derive(Clone, Deserialize)]
pub struct ResponseKey {
    /// A hash of the tenant.
    pub(crate) owner: String,
    /// A hash of the tenant and the id.
    pub(crate) digest: String,
}

impl ResponseKey {
    pub(crate) fn new(caller: &Caller, id: &str) -> Self {
        let owner = blake3::hash(if let Caller::Tenant(name) = caller { name.as_bytes() } else { b"" });
        Self { owner: owner.to_string(), digest: blake3::keyed_hash(owner.as_bytes(), id.as_bytes()).to_string() }
    }

    /// The rank of the worker at `url` among those that may keep this response.
    pub fn rank(&self, url: &str) -> [u8; 32] {
        rendezvous_rank(&self.digest, url)
    }
}

/// What to do with a key. The result is the record for `Get`, and an empty one for the others. It is `None` if there is
/// no such record, or no room for it.
#[derive(Clone)]
pub enum StoreCall {
    /// Keeps a record.
    Put(ResponseRecord),
    /// Reads it.
    Get,
    /// Drops it.
    Delete,
}

pub(crate) struct ResponseStore {
    capacity_bytes: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    tenants: HashMap<String, TenantRecords>,
    bytes: usize,
    clock: u64,
}

#[derive(Default)]
struct TenantRecords {
    /// Each record and the time of its last use, by digest.
    records: HashMap<String, (ResponseRecord, u64)>,
    by_last_use: BTreeMap<u64, String>,
    bytes: usize,
}

impl ResponseStore {
    pub fn new(capacity_bytes: usize) -> Self {
        Self { capacity_bytes, state: Mutex::default() }
    }

    pub fn call(&self, key: &ResponseKey, call: StoreCall) -> Option<ResponseRecord> {
        let mut state = self.state.lock().unwrap();
        let held = state.remove(key);
        let result = match call {
            StoreCall::Get => held.inspect(|record| state.insert(key, record.clone())),
            StoreCall::Delete => held.map(|_| Bytes::new()),
            StoreCall::Put(record) if record.len() + ENTRY_BYTES > self.capacity_bytes => None,
            StoreCall::Put(record) => {
                state.insert(key, record);
                while state.bytes > self.capacity_bytes {
                    state.evict();
                }
                state.tenants.get(&key.owner).and_then(|own| own.records.get(&key.digest)).map(|_| Bytes::new())
            }
        };
        metrics::gauge!("baton_stored_response_bytes").set(state.bytes as f64);
        result
    }
}

impl State {
    fn insert(&mut self, key: &ResponseKey, record: ResponseRecord) {
        let (own, bytes) = (self.tenants.entry(key.owner.clone()).or_default(), record.len() + ENTRY_BYTES);
        self.clock += 1;
        self.bytes += bytes;
        own.bytes += bytes;
        own.by_last_use.insert(self.clock, key.digest.clone());
        own.records.insert(key.digest.clone(), (record, self.clock));
    }

    fn remove(&mut self, key: &ResponseKey) -> Option<ResponseRecord> {
        let own = self.tenants.get_mut(&key.owner)?;
        let (record, last_use) = own.records.remove(&key.digest)?;
        own.by_last_use.remove(&last_use);
        own.bytes -= record.len() + ENTRY_BYTES;
        self.bytes -= record.len() + ENTRY_BYTES;
        if own.records.is_empty() {
            self.tenants.remove(&key.owner);
        }
        Some(record)
    }

    fn evict(&mut self) {
        let (owner, own) = self.tenants.iter().max_by_key(|(_, own)| own.bytes).expect("the store is not empty");
        let (_, digest) = own.by_last_use.first_key_value().expect("a listed tenant has a record");
        self.remove(&ResponseKey { owner: owner.clone(), digest: digest.clone() });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_store_takes_the_least_recently_used_record_of_the_tenant_that_holds_the_most() {
        let store = ResponseStore::new(4 * (1000 + ENTRY_BYTES));
        let call = |tenant: &str, id: u32, call| {
            store.call(&ResponseKey::new(&Caller::Tenant(tenant.into()), &id.to_string()), call).is_some()
        };
        let put = |bytes| StoreCall::Put(vec![0; bytes].into());
        assert!(call("quiet", 0, put(1000)));
        for id in 1..50 {
            assert!(call("busy", id, put(1000)) && call("busy", 1, StoreCall::Get));
        }
        assert!(!call("busy", 50, put(10_000)));
        assert_eq!((0..=50).filter(|&id| call("busy", id, StoreCall::Get)).collect::<Vec<_>>(), [1, 48, 49]);
        assert!(call("quiet", 0, StoreCall::Delete) && !call("quiet", 0, StoreCall::Get));
        assert_eq!(store.state.lock().unwrap().bytes, 3 * (1000 + ENTRY_BYTES));
    }
}
