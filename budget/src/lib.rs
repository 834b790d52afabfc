//! Shares processor time and memory among clients, for all work outside the model.
//!
//! A process has one [`Budget`], and each client has a [`Share`] of it.
//!
//! - Work is done in slices, and each slice takes a [`Turn`]. Clients take turns in rotation, and work that has proved long
//!   has a [`Lane`] of its own, so short work never waits for it.
//! - Memory is a [`Hold`] on a [`Pool`]. No client can take all of a pool, and a small hold is never refused.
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

pub use memory::{Hold, Pool, release_free_memory};
pub use spool::Spool;
pub use turns::{Lane, Turn};

/// What all clients share. Clones are the same budget.
#[derive(Clone)]
pub struct Budget(Arc<Totals>);

struct Totals {
    limits: Limits,
    /// By lane.
    turns: [Arc<Semaphore>; 3],
    /// By pool.
    held_bytes: [AtomicIsize; 3],
    accounts: Mutex<HashMap<ClientId, Weak<Account>>>,
}

/// The sizes of a [`Budget`].
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The cores that its lanes are sized for.
    pub cores: usize,
    /// Of [`Pool::Replies`].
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
    /// With nothing in use.
    pub fn new(limits: Limits) -> Self {
        let turns = Lane::ALL.map(|lane| Arc::new(Semaphore::new(lane.turns(limits.cores))));
        Self(Arc::new(Totals { limits, turns, held_bytes: Default::default(), accounts: Mutex::default() }))
    }

    /// All shares of one client count together.
    pub fn share(&self, client: ClientId) -> Share {
        let mut accounts = self.0.accounts.lock().unwrap();
        let account = accounts.get(&client).and_then(Weak::upgrade).unwrap_or_else(|| {
            let turns = Lane::ALL.map(|lane| Arc::new(Semaphore::new(lane.turns_of_one_client(self.0.limits.cores))));
            let account = Arc::new(Account { budget: self.clone(), client, turns, held_bytes: Default::default() });
            accounts.insert(client, Arc::downgrade(&account));
            account
        });
        Share(account)
    }
}

/// One client's way to use a [`Budget`].
#[derive(Clone)]
pub struct Share(Arc<Account>);

struct Account {
    budget: Budget,
    client: ClientId,
    turns: [Arc<Semaphore>; 3],
    held_bytes: [AtomicIsize; 3],
}

impl Share {
    /// Whose it is.
    pub fn client(&self) -> ClientId {
        self.0.client
    }

    /// What it is a share of.
    pub fn budget(&self) -> &Budget {
        &self.0.budget
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        let mut accounts = self.budget.0.accounts.lock().unwrap();
        // The client may have opened a new one meanwhile.
        if accounts.get(&self.client).is_some_and(|account| account.strong_count() == 0) {
            accounts.remove(&self.client);
        }
    }
}
