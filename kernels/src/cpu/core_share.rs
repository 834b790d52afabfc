//! How a back end learns how many of its threads may compute, on cores that other processes use too.

/// What a back end may use of the cores at the moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allowance {
    /// Threads that compute, the one that runs the pass included.
    pub threads: usize,
    /// Whether a waiting thread stays awake for some microseconds. It pays only if each thread has a core to itself.
    pub spin: bool,
}

/// A back end's changing share of the cores. The thread that runs the passes makes every call.
pub trait CoreShare: Send {
    /// A pass begins. If it `samples`, a client is waiting for its next token.
    fn begin_pass(&mut self, samples: bool);

    /// It is called every few microseconds while the pass computes, so it must be cheap.
    fn allowance(&mut self) -> Allowance;

    /// The pass has ended, or failed.
    fn end_pass(&mut self);
}
