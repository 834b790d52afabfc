//! Tells routers what a worker's cache holds: Baton's own over the link, and others over ZMQ in SGLang's format.
//!
//! - No change is ever dropped on the way in, because a page can be named only from its parent.
//! - The thread that names pages waits for no socket. A reader that falls behind loses its place, and can tell.
//! - The link carries only ids. Tokens and salts are kept, and sent, only when ZMQ is turned on.

mod config;
mod ledger;
mod payload;
mod publisher;
mod zmq;

pub use config::EventsConfig;
pub use publisher::Publisher;
pub use zmq::BindError;
