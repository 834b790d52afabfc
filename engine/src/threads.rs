//! Starts the engine's threads. Each has a name, for profilers and panics.

use std::thread::{Builder, JoinHandle};

pub(crate) fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> JoinHandle<()> {
    Builder::new().name(name.into()).spawn(run).expect("a thread can be started")
}
