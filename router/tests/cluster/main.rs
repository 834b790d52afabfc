//! The real router in front of fake workers, over loopback sockets.

mod health;
mod rig;
mod routing;
