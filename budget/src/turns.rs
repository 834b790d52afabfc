//! Fair queues for processor time.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Share;

/// A queue for turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// For work between two tokens that has proved to take about as long as waking a process. Several such turns run on each
    /// core, so that one's wake-up overlaps another's work.
    Quick,
    /// For short work between two tokens of a stream, which new requests must not hold up.
    Token,
    /// For work that has taken, and is about to take, only milliseconds.
    Short,
    /// For all other work. It leaves most cores to the model.
    Long,
}

impl Lane {
    pub(crate) const ALL: [Self; 4] = [Self::Quick, Self::Token, Self::Short, Self::Long];

    /// How many turns run at once. A long turn may tokenize a whole context, so this number bounds memory too.
    pub(crate) fn turns(self, cores: usize) -> usize {
        match self {
            Self::Quick => 4 * cores.max(2),
            Self::Token | Self::Short => cores.max(2),
            Self::Long => (cores / 2).clamp(1, 4),
        }
    }

    /// How many turns one client may run or have in the common queue. Its further turns wait behind those, so clients
    /// are served round-robin.
    pub(crate) fn turns_of_one_client(self, cores: usize) -> usize {
        match self {
            Self::Quick | Self::Token | Self::Short => self.turns(cores) / 2,
            Self::Long => self.turns(cores),
        }
    }
}

/// The free turns of each [`Lane`].
pub(crate) type Turns = [Arc<Semaphore>; Lane::ALL.len()];

/// The right to do one slice of work.
pub struct Turn {
    _permits: [OwnedSemaphorePermit; 2],
}

impl Share {
    /// Waits for a turn.
    pub async fn turn(&self, lane: Lane) -> Turn {
        let take =
            async |turns: &Turns| Arc::clone(&turns[lane as usize]).acquire_owned().await.expect("it is never closed");
        Turn { _permits: [take(&self.0.turns).await, take(&self.0.budget.0.turns).await] }
    }
}
