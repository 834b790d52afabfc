//! The edge over loopback sockets, in front of a scripted service.

mod chat;
mod clients;
mod hints;
mod link;
mod probe;
mod refusals;
mod rig;
mod samples;
mod tenants;
mod text;
