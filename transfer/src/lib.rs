//! Moves KV pages between workers. Decode dials, and decode pulls: no peer ever writes a worker's memory.
//!
//! - [`protocol`] is what the two leaders say, as plain data. [`Control`] carries it over QUIC, one stream a room.
//! - A [`Transport`] moves the bytes, rank to rank, and checks every tile as it arrives. A [`TransportChoice`] starts TCP,
//!   QUIC, RDMA or shared memory.
//! - Both ends of every connection prove the [`ClusterSecret`], and workers of different [`Format`]s refuse each other.

mod choice;
mod codec;
mod control;
mod format;
mod fuzz;
mod grants;
mod links;
mod pipes;
pub mod protocol;
mod quic;
pub mod rank_link;
mod ranked;
pub mod rdma;
mod secret;
mod shm;
mod tcp;
mod transport;

pub use choice::{StartError, TransportChoice};
pub use control::{Control, ControlConfig, Incoming};
pub use format::{Format, Mismatch};
#[doc(hidden)]
pub use fuzz::parse_frames;
pub use secret::ClusterSecret;
pub use transport::{PageRead, Read, ReadDone, ReadError, Transport, TransportConfig};
