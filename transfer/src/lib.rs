//! Moves KV pages between workers. The decode worker connects and pulls, so no peer ever writes a worker's memory.
//!
//! - [`protocol`] has the messages between the two workers' schedulers, as plain data. [`Control`] carries them over
//!   QUIC, with one stream for each room (one hand-off).
//! - A [`Transport`] moves the bytes from the rank that has the pages (the holder) to the rank that wants them (the
//!   reader), and checks every tile as it arrives. A [`TransportChoice`] starts TCP, QUIC, RDMA or shared memory.
//! - Both ends of every connection prove the [`ClusterSecret`], and workers of different [`Format`]s refuse each other.

mod choice;
mod codec;
mod connections;
mod control;
mod fallback;
mod format;
mod fuzz;
mod grants;
mod pipes;
pub mod protocol;
mod quic;
pub mod rank_link;
pub mod rdma;
mod secret;
mod shm;
mod tcp;
mod transport;

pub use choice::{StartError, TransportChoice};
pub use connections::QuicConfig;
pub use control::{Control, Incoming};
pub use format::{Format, Mismatch};
#[doc(hidden)]
pub use fuzz::parse_frames;
pub use secret::ClusterSecret;
pub use transport::{PageRead, Read, ReadDone, ReadError, Transport, TransportConfig};
