//! What every serving process has, router or worker: the flags of its HTTP frontend, its config file, its log, its cluster secret, its
//! tenants file and its shutdown. Nothing here knows of a model or an engine.

mod config_file;
mod frontend;
mod host;
mod logging;
mod parse;
mod secret;
mod shutdown;
mod tenants;

pub use config_file::{CONFIG, config_flag, matches_with_config, parse_with_config};
pub use frontend::FrontendFlags;
pub use host::host_name;
pub use logging::LogFlags;
pub use parse::{count, parse_host, parse_seconds};
pub use secret::SecretFlags;
pub use shutdown::Shutdown;
