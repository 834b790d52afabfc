//! The flags that say how a worker hands prompts off.

use std::net::IpAddr;
use std::time::Duration;

use baton_engine::PeerConfig;
use baton_transfer::protocol::TransportKind;
use baton_transfer::{ClusterSecret, TransportChoice};

use crate::{RoleSettings, parse_host};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Hand-off")]
pub(crate) struct HandoffFlags {
    /// The address that other workers reach this one at [default: the one that they dial]
    #[arg(long, value_name = "HOST", value_parser = parse_host)]
    advertise_host: Option<IpAddr>,
    /// How KV pages travel: auto is RDMA where both ends have it, otherwise TCP; quic is encrypted
    #[arg(long, default_value = "auto", value_parser = ["auto", "tcp", "quic", "rdma"])]
    transport: String,
    /// The UDP port that decode workers dial [default: 8998 on a prefill worker if it is free, else any]
    #[arg(long, value_name = "PORT")]
    disaggregation_bootstrap_port: Option<u16>,
    /// Decode computes a prompt itself when it lacks fewer tokens than this [default: one page]
    #[arg(long, value_name = "TOKENS")]
    pub disaggregation_min_tokens: Option<usize>,
    /// How long a transfer may stall before decode computes the prompt itself
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = parse_seconds)]
    disaggregation_timeout: Duration,
}

impl HandoffFlags {
    pub fn peer_config(&self, host: IpAddr, role: &RoleSettings, secret: ClusterSecret) -> PeerConfig {
        PeerConfig {
            timeout: self.disaggregation_timeout,
            host,
            advertised_host: self.advertise_host,
            control_ports: self.disaggregation_bootstrap_port.map_or(vec![role.control_port, 0], |port| vec![port]),
            transport: TransportChoice { only: TransportKind::named(&self.transport) },
            secret,
        }
    }
}

fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "it must be from 0.001 to 86400 seconds".into())
}
