//! The prefill role.
