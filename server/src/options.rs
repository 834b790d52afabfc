//! What a server is started with.

use baton_budget::Budget;
use serde_json::{Map, Value};

use crate::{ClientLimits, Keys, Origins, ServerTls, Traces};

/// The server's settings.
#[derive(Clone, Default)]
pub struct Options {
    /// What a router must present to use a worker's link. Both derive it from the cluster secret.
    pub link_token: String,
    /// The API keys.
    pub keys: Keys,
    /// The web pages that may call, and the names that they may use.
    pub origins: Origins,
    /// The limits on clients.
    pub limits: ClientLimits,
    /// Whether `/metrics` has SGLang's names too.
    pub sglang_metrics: bool,
    /// Whether each event of `/generate` has only what is new.
    pub incremental_streaming: bool,
    /// How the process was started, for `/server_info`.
    pub launch: Map<String, Value>,
    /// The budget for work outside the model. A worker shares it with its frontend.
    pub budget: Budget,
    /// With a certificate, the port speaks only TLS.
    pub tls: Option<ServerTls>,
    /// Where requests' spans go.
    pub traces: Option<Traces>,
}

impl Options {
    /// The scheme of the server's URL.
    pub fn scheme(&self) -> &'static str {
        if self.tls.is_some() { "https" } else { "http" }
    }
}
