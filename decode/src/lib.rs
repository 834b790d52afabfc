//! The decode role.
