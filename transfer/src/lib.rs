//! Moves KV pages between workers.
