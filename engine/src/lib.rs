//! Carries out the scheduler's decisions.
