//! The real scheduler, driven by fake ranks and a fake network on a virtual clock.

mod cluster;
mod directed;
mod model;
mod rank;
mod seeded;
mod tiers;
