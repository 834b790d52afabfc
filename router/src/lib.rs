//! Chooses workers and watches their health.
