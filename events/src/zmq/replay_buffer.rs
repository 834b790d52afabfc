//! The latest batches. Every subscriber and every replay reads this one copy, so a slow one costs no memory.

use std::collections::VecDeque;

use bytes::Bytes;
use tokio::sync::watch;

use crate::EventsConfig;

/// Beyond this the oldest batches go, however few there are.
const MAX_BYTES: usize = 64 << 20;

pub(crate) struct ReplayBuffer {
    batches: watch::Sender<Batches>,
    capacity: usize,
}

#[derive(Default)]
struct Batches {
    kept: VecDeque<Bytes>,
    bytes: usize,
    /// The sequence number of the next batch.
    end: u64,
}

impl ReplayBuffer {
    pub fn new(config: &EventsConfig) -> Self {
        Self { batches: watch::Sender::default(), capacity: config.buffer_steps.max(config.hwm) }
    }

    pub fn push(&self, batch: Bytes) {
        self.batches.send_modify(|batches| {
            while !batches.kept.is_empty()
                && (batches.kept.len() >= self.capacity || batches.bytes + batch.len() > MAX_BYTES)
            {
                batches.bytes -= batches.kept.pop_front().map_or(0, |oldest| oldest.len());
            }
            batches.bytes += batch.len();
            batches.kept.push_back(batch);
            batches.end += 1;
        });
    }

    pub fn end(&self) -> u64 {
        self.batches.borrow().end
    }

    /// The first batch numbered `from` or later, among the `latest` ones.
    pub fn first(&self, from: u64, latest: usize) -> Option<(u64, Bytes)> {
        let batches = self.batches.borrow();
        let behind = batches.end.saturating_sub(from).min(latest.min(batches.kept.len()) as u64);
        let batch = batches.kept.get(batches.kept.len() - behind as usize)?;
        Some((batches.end - behind, batch.clone()))
    }

    /// Waits until batch `sequence` has been pushed.
    pub async fn reaches(&self, sequence: u64) {
        self.batches.subscribe().wait_for(|batches| batches.end > sequence).await.expect("this is the sender");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_buffer_is_bounded_in_batches_and_in_bytes() {
        let buffer = ReplayBuffer::new(&r#"{"buffer_steps": 3, "hwm": 2}"#.parse().unwrap());
        (0..5).for_each(|byte| buffer.push(vec![byte].into()));
        let first = |from, latest| buffer.first(from, latest).map(|(sequence, batch)| (sequence, batch[0]));
        assert_eq!([first(0, 9), first(0, 2), first(4, 2)], [Some((2, 2)), Some((3, 3)), Some((4, 4))]);
        assert_eq!([first(5, 9), first(u64::MAX, 9), first(0, 0)], [None; 3]);
        buffer.push(vec![0; MAX_BYTES].into());
        assert_eq!(first(0, 9), Some((5, 0)));
    }
}
