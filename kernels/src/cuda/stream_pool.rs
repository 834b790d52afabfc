//! A pool of CUDA streams, each with buffers of its own, that are lent to one call at a time.
//!
//! No lock is held during a loan, so a call that is stuck holds up only its own stream.

use std::io;
use std::sync::{Arc, Condvar, Mutex};

use super::driver::{Context, Result, Stream};
use crate::BackendError;

/// Streams are made as calls overlap, and kept. A call past this many waits for one.
const MOST_STREAMS: usize = 64;

type Make<T> = dyn Fn(&Arc<Context>) -> Result<T> + Send + Sync;

pub(super) struct StreamPool<T> {
    context: Arc<Context>,
    make: Box<Make<T>>,
    state: Mutex<State<T>>,
    returned: Condvar,
}

struct State<T> {
    idle: Vec<(Stream, T)>,
    lent: usize,
}

impl<T> StreamPool<T> {
    /// Makes the first stream at once. `make` allocates a stream's buffers.
    pub fn new(
        context: &Arc<Context>,
        make: impl Fn(&Arc<Context>) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Self> {
        let state = Mutex::new(State { idle: vec![(Stream::new(context, true)?, make(context)?)], lent: 0 });
        Ok(Self { context: context.clone(), make: Box::new(make), state, returned: Condvar::new() })
    }

    /// Lends `work` a stream and its buffers. However `work` ends, all that it queued has ended when this returns.
    pub fn lend<R>(&self, work: impl FnOnce(&Stream, &mut T) -> io::Result<R>) -> io::Result<R> {
        self.context.bind()?;
        let mut state =
            self.returned.wait_while(self.state.lock().unwrap(), |state| state.lent == MOST_STREAMS).unwrap();
        state.lent += 1;
        let mut loan = Loan { pool: self, entry: state.idle.pop() };
        drop(state);
        let (stream, buffers) = match &mut loan.entry {
            Some(entry) => entry,
            none => none.insert((Stream::new(&self.context, true)?, (self.make)(&self.context)?)),
        };
        work(stream, buffers)
    }
}

struct Loan<'a, T> {
    pool: &'a StreamPool<T>,
    entry: Option<(Stream, T)>,
}

impl<T> Drop for Loan<'_, T> {
    fn drop(&mut self) {
        // A stream that has failed is not kept.
        let entry = self.entry.take().filter(|(stream, _)| stream.wait().is_ok());
        let mut state = self.pool.state.lock().unwrap();
        state.idle.extend(entry);
        state.lent -= 1;
        self.pool.returned.notify_one();
    }
}

impl From<BackendError> for io::Error {
    fn from(error: BackendError) -> Self {
        let is_shortage = matches!(error, BackendError::OutOfMemory(_));
        Self::new(if is_shortage { io::ErrorKind::OutOfMemory } else { io::ErrorKind::Other }, error)
    }
}
