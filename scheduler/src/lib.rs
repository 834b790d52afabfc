//! Decides each step, with no I/O and no clock.
