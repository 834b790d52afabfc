//! Counts the memory that clients hold. It takes no lock, so the scheduler's thread may use it.

use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::Relaxed;

use baton_request::Failure;

use crate::{Limits, Share};

/// A client may hold this many times what it leaves free: four fifths of a pool if it is alone.
const HELD_FOR_EACH_FREE_BYTE: isize = 4;

/// Memory for one purpose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryPool {
    /// Requests' bodies, and what they are parsed into.
    Bodies,
    /// Output that waits for its client.
    Replies,
    /// Compiled grammars, and each answer's matcher.
    Grammars,
}

impl MemoryPool {
    fn bytes(self, limits: &Limits) -> isize {
        match self {
            Self::Bodies => 512 << 20,
            Self::Replies => limits.reply_bytes as isize,
            Self::Grammars => 256 << 20,
        }
    }

    /// The part of each hold that is not counted, so that large holds never crowd out small ones. Other limits bound
    /// the number of holds.
    fn uncounted_bytes(self) -> isize {
        match self {
            Self::Bodies | Self::Replies => 64 << 10,
            Self::Grammars => 2 << 20,
        }
    }

    fn purpose(self) -> &'static str {
        match self {
            Self::Bodies => "request bodies",
            Self::Replies => "output that has not been sent (--reply-buffer-size)",
            Self::Grammars => "grammars",
        }
    }
}

/// A memory reservation: bytes that count against a client until it is dropped.
pub struct Hold {
    share: Share,
    pool: MemoryPool,
    bytes: AtomicIsize,
}

impl Share {
    /// An empty hold on `pool`.
    pub fn hold(&self, pool: MemoryPool) -> Hold {
        Hold { share: self.clone(), pool, bytes: AtomicIsize::new(0) }
    }
}

impl Hold {
    /// The bytes that are held now.
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed) as usize
    }

    /// Reserves `bytes` more. It fails, and changes nothing, if the client would exceed its share.
    pub fn grow(&self, bytes: usize) -> Result<(), Failure> {
        let Some((own, total)) = self.add(bytes as isize) else { return Ok(()) };
        let size = self.pool.bytes(&self.share.0.budget.0.limits);
        if own <= (size - total) * HELD_FOR_EACH_FREE_BYTE {
            return Ok(());
        }
        self.shrink(bytes);
        let (size, purpose) = (size >> 20, self.pool.purpose());
        Err(Failure::Overloaded(format!("the server has {size} MiB for {purpose}, and this client has had its share")))
    }

    /// Releases bytes that [`grow`](Self::grow) reserved.
    pub fn shrink(&self, bytes: usize) {
        self.add(-(bytes as isize));
    }

    /// Grows or shrinks to `bytes`.
    pub fn resize(&mut self, bytes: usize) -> Result<(), Failure> {
        self.shrink(self.bytes().saturating_sub(bytes));
        self.grow(bytes - self.bytes())
    }

    /// Adds `bytes`. If the counted part changed, returns what this client and all clients now hold of the pool.
    fn add(&self, bytes: isize) -> Option<(isize, isize)> {
        let counted = |bytes: isize| (bytes - self.pool.uncounted_bytes()).max(0);
        let before = self.bytes.fetch_add(bytes, Relaxed);
        let change = counted(before + bytes) - counted(before);
        let add = |held: &[AtomicIsize; 3]| held[self.pool as usize].fetch_add(change, Relaxed) + change;
        (change != 0).then(|| (add(&self.share.0.held_bytes), add(&self.share.0.budget.0.held_bytes)))
    }
}

/// Gives freed memory back to the system. The allocator keeps it for each thread, where nothing counts it.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer.
    unsafe {
        libc::malloc_trim(0);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.shrink(self.bytes());
    }
}
