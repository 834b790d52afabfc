//! The flag that publishes a worker's KV events to routers other than Baton's.

use baton_events::{BindError, EventsConfig, Publisher};
use baton_server::Keys;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "KV events")]
pub(crate) struct EventFlags {
    /// Publish KV events over ZMQ in SGLang's format, with tokens and salts in the clear: {"publisher": "zmq"}, and
    /// any of endpoint, bind, replay_endpoint, buffer_steps, hwm, max_queue_size, topic and format. Baton's own router
    /// does not need it
    #[arg(long, value_name = "JSON")]
    kv_events_config: Option<EventsConfig>,
}

impl EventFlags {
    /// Refuses the default endpoint if there are tenants. A subscriber needs no key, so the operator must choose who
    /// can reach the stream.
    pub fn check(&self, keys: &Keys) -> anyhow::Result<()> {
        anyhow::ensure!(
            keys.tenants.is_none() || !self.kv_events_config.as_ref().is_some_and(EventsConfig::uses_default_endpoint),
            "KV events would show every tenant's prompts to any user of this machine; give --kv-events-config an \
             \"endpoint\" that only their reader can reach, such as an ipc:// path in a private folder"
        );
        Ok(())
    }

    pub fn advertised(&self, page_tokens: usize) -> serde_json::Value {
        self.kv_events_config.as_ref().map(|config| config.advertised(page_tokens)).unwrap_or_default()
    }

    /// Every worker has a publisher, because Baton's router reads it over the link.
    pub async fn publisher(&self) -> Result<Publisher, BindError> {
        Publisher::start(&self.kv_events_config.clone().unwrap_or_default()).await
    }
}
