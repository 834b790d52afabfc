//! Transports and the control channel, between peers that each test starts on loopback.

mod rig;
mod shm;

mod conformance;
mod control;
