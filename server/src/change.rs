//! Changes to a worker's weights, adapters, memory and pausing, as a [`Service`](crate::Service) is asked for them.

use serde::{Deserialize, Serialize};

/// A change to a worker's weights, adapters, memory or pausing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ModelChange {
    /// Give new requests these weights.
    Weights {
        /// The checkpoint.
        source: Source,
        /// Their name. The default is the start of their digest.
        version: Option<String>,
        /// Whether to end every request.
        aborts: bool,
        /// Whether to be paused afterwards.
        pauses: bool,
    },
    /// Give the weights another name.
    Version {
        /// The name.
        version: String,
        /// Whether to end every request.
        aborts: bool,
    },
    /// Load an adapter, in place of any that has this name.
    LoadAdapter(String, Source),
    /// Unload the adapter of this name, if there is one.
    UnloadAdapter(String),
    /// Stop computing.
    Pause(PauseMode),
    /// Go on.
    Continue,
    /// Give memory back to the system.
    Release(Memory),
    /// Take it again.
    Resume(Memory),
}

/// A checkpoint or an adapter on a worker's disk.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// Its folder or its file.
    pub path: String,
    /// The digest that it must have, once that is known.
    pub digest: Option<String>,
}

/// What a pause does to the requests in progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PauseMode {
    /// They end, with the tokens that they have.
    Abort,
    /// They give up their pages, and wait.
    Retract,
    /// They keep their pages, and wait.
    InPlace,
}

/// Parts of a worker's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    /// The weights.
    pub weights: bool,
    /// L1.
    pub kv_cache: bool,
}

impl ModelChange {
    /// The files that it names, if any.
    pub fn source_mut(&mut self) -> Option<&mut Source> {
        match self {
            Self::Weights { source, .. } | Self::LoadAdapter(_, source) => Some(source),
            _ => None,
        }
    }
}
