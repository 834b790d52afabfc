//! Tells routers what a worker's cache holds: Baton's own over the link, and others over ZMQ in SGLang's format.
//!
//! - No change is ever dropped on the way in, because a page's event id derives from its parent's.
//! - The thread that makes events waits for no socket. A reader that falls behind loses its place, and can tell.
//! - The link carries only ids. Tokens and salts are kept, and sent, only when ZMQ is turned on.

mod batch;
mod config;
mod publisher;
mod tracker;
mod zmq;

pub use config::EventsConfig;
pub use publisher::Publisher;
pub use zmq::BindError;
