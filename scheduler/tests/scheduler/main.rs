//! The real scheduler, driven by fake ranks and a fake network on a virtual clock.

mod checks;
mod clients;
mod cluster;
mod crashes;
mod damage;
mod directed;
mod groups;
mod late;
mod model;
mod partial;
mod pauses;
mod rank;
mod seeded;
mod stores;
mod tiers;
mod windows;
