//! Shares processor time and memory among clients, for all work outside the model.
//!
//! A process has one [`Budget`], and each client has a [`Share`] of it.
//!
//! - Work is done in slices, and each slice takes a [`Turn`]. Clients take turns in rotation, and work that has proved long
//!   has a [`Lane`] of its own, so short work never waits for it.
//! - Memory is a [`Hold`] on a [`MemoryPool`]. No client can take all of a pool, and a small hold is never refused.
//! - Work belongs to a future. Once that is dropped, as it is when a client leaves, the work ends with its slice.

pub mod job;
mod memory;
mod spool;
pub mod stderr;
mod turns;

use std::collections::HashMap;
use std::sync::atomic::AtomicIsize;
use std::sync::{Arc, Mutex, Weak};

use baton_request::ClientId;
use tokio::sync::Semaphore;

pub use memory::{Hold, MemoryPool, release_free_memory};
pub use spool::Spool;
use turns::Turns;
pub use turns::{Lane, Turn};

/// What all clients share. Clones are the same budget.
#[derive(Clone)]
pub struct Budget(Arc<BudgetState>);

struct BudgetState {
    limits: Limits,
    turns: Turns,
    /// The bytes held of each [`MemoryPool`].
    held_bytes: [AtomicIsize; 3],
    clients: Mutex<HashMap<ClientId, Weak<ClientUsage>>>,
}

/// The sizes of a [`Budget`].
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The cores that its lanes are sized for.
    pub cores: usize,
    /// The size of [`MemoryPool::Replies`].
    pub reply_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { cores: std::thread::available_parallelism().map_or(1, usize::from), reply_bytes: 256 << 20 }
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self::new(Limits::default())
    }
}

impl Budget {
    /// A budget with nothing in use.
    pub fn new(limits: Limits) -> Self {
        let turns = Lane::ALL.map(|lane| Arc::new(Semaphore::new(lane.turns(limits.cores))));
        Self(Arc::new(BudgetState { limits, turns, held_bytes: Default::default(), clients: Mutex::default() }))
    }

    /// The share of `client`. All shares of one client count together.
    pub fn share(&self, client: ClientId) -> Share {
        let mut clients = self.0.clients.lock().unwrap();
        let usage = clients.get(&client).and_then(Weak::upgrade).unwrap_or_else(|| {
            let turns = Lane::ALL.map(|lane| Arc::new(Semaphore::new(lane.turns_of_one_client(self.0.limits.cores))));
            let usage = Arc::new(ClientUsage { budget: self.clone(), client, turns, held_bytes: Default::default() });
            clients.insert(client, Arc::downgrade(&usage));
            usage
        });
        Share(usage)
    }
}

/// One client's fair share of a [`Budget`].
#[derive(Clone)]
pub struct Share(Arc<ClientUsage>);

struct ClientUsage {
    budget: Budget,
    client: ClientId,
    turns: Turns,
    held_bytes: [AtomicIsize; 3],
}

impl Share {
    /// The client that this share belongs to.
    pub fn client(&self) -> ClientId {
        self.0.client
    }

    /// The budget that this is a share of.
    pub fn budget(&self) -> &Budget {
        &self.0.budget
    }
}

impl Drop for ClientUsage {
    fn drop(&mut self) {
        let mut clients = self.budget.0.clients.lock().unwrap();
        // The client may have been given a new entry meanwhile.
        if clients.get(&self.client).is_some_and(|usage| usage.strong_count() == 0) {
            clients.remove(&self.client);
        }
    }
}
