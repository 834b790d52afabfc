//! The frontend over loopback sockets, in front of a scripted service.

mod access;
mod agents;
mod budgets;
mod chat;
mod clients;
mod fields;
mod hints;
mod http;
mod journal;
mod limits;
mod link;
mod origins;
mod probe;
mod refusals;
mod rig;
mod samples;
mod sglang;
mod tenants;
mod text;
mod tokenize;
mod tools;
