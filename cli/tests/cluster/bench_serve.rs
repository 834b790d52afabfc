//! `baton bench serve`.
