//! The real scheduler, driven by fake ranks and a fake network on a virtual clock.

mod checks;
mod clients;
mod cluster;
mod crashes;
mod damage;
mod deferred;
mod directed;
mod groups;
mod model;
mod node;
mod partial;
mod pauses;
mod rank;
mod seeded;
mod snapshots;
mod speculation;
mod stores;
mod tenants;
mod tiers;
mod updates;
mod windows;
