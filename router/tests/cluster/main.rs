//! The real router in front of fake workers, over loopback sockets.

mod cache;
mod discovery;
mod health;
mod moves;
mod rig;
mod roles;
mod routing;
