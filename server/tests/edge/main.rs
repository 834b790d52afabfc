//! The edge over loopback sockets, in front of a scripted service.

mod chat;
mod link;
mod refusals;
mod rig;
mod samples;
mod text;
