//! The flags that say how a worker hands prompts off.

use std::net::IpAddr;
use std::time::Duration;

use baton_engine::PeerConfig;
use baton_server::{AllowedPeers, PeerRule, Role};
use baton_transfer::protocol::TransportKind;
use baton_transfer::rdma::RdmaOptions;
use baton_transfer::{ClusterSecret, TransportChoice};

use crate::{RoleSettings, parse_host, parse_seconds};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Hand-off")]
pub(crate) struct HandoffFlags {
    /// The role, as SGLang's launch scripts give it. It must agree with the command
    #[arg(long, value_name = "ROLE", value_parser = ["prefill", "decode", "null"])]
    disaggregation_mode: Option<String>,
    /// The address that other workers reach this one at [default: the one that they dial]
    #[arg(long, value_name = "HOST", value_parser = parse_host)]
    advertise_host: Option<IpAddr>,
    /// How KV pages travel: auto is shm between GPUs of one host, else RDMA where both ends have it, else TCP; quic is encrypted
    #[arg(long, default_value = "auto", value_parser = ["auto", "tcp", "quic", "rdma", "shm"])]
    transport: String,
    /// The RDMA devices to use, such as mlx5_0,mlx5_1 [default: the fastest active ones]
    #[arg(long, value_name = "NAME[,NAME...]", value_delimiter = ',')]
    disaggregation_ib_device: Vec<String>,
    /// The port of each RDMA device [default: its fastest active one]
    #[arg(long, value_name = "N")]
    disaggregation_ib_port: Option<u8>,
    /// The GID of each RDMA port [default: a routable RoCE v2 address]
    #[arg(long, value_name = "N")]
    disaggregation_ib_gid_index: Option<u8>,
    /// A host that a request may name in bootstrap_host or kv_hints, beside loopback and the cluster's members; repeatable
    #[arg(long, value_name = "HOST|CIDR")]
    allow_peer: Vec<PeerRule>,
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
    pub fn check_role(&self, role: Role) -> anyhow::Result<()> {
        let Some(mode) = &self.disaggregation_mode else { return Ok(()) };
        let meant = if mode == "prefill" { Role::Prefill } else { Role::Decode };
        anyhow::ensure!(
            meant == role,
            "this is a {role} worker; for --disaggregation-mode {mode}, run `baton {meant}`"
        );
        Ok(())
    }

    pub fn allowed_peers(&self) -> AllowedPeers {
        AllowedPeers::new(self.allow_peer.clone())
    }

    pub fn peer_config(&self, host: IpAddr, role: &RoleSettings, secret: ClusterSecret) -> PeerConfig {
        let rdma = RdmaOptions {
            devices: self.disaggregation_ib_device.clone(),
            port: self.disaggregation_ib_port,
            gid_index: self.disaggregation_ib_gid_index,
        };
        PeerConfig {
            timeout: self.disaggregation_timeout,
            host,
            advertised_host: self.advertise_host,
            control_ports: self.disaggregation_bootstrap_port.map_or(vec![role.control_port, 0], |port| vec![port]),
            transport: TransportChoice { only: TransportKind::named(&self.transport), rdma },
            secret,
        }
    }
}
