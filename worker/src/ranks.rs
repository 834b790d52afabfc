//! The flags that divide a worker into ranks.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, ensure};
use baton_daemon::{count, parse_seconds};
use baton_engine::RankConfig;

/// The limit on ranks, which is low because every pair of them has a connection.
const MAX_RANKS: usize = 256;

/// How many ranks a worker has, and on how many hosts.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Ranks")]
pub struct RankFlags {
    /// Ranks that share out every matrix. Each rank is a process, with a GPU of its own if the worker uses GPUs
    #[arg(long, aliases = ["tp", "tensor-parallel-size"], value_name = "N", default_value_t = 1)]
    #[arg(value_parser = count(1, MAX_RANKS as u64))]
    tp_size: usize,
    /// Pipeline stages, which share out the layers. Each has --tp-size ranks
    #[arg(long, aliases = ["pp", "pipeline-parallel-size"], value_name = "N", default_value_t = 1)]
    #[arg(value_parser = count(1, MAX_RANKS as u64))]
    pp_size: usize,
    /// Teams of a stage's ranks, each of which has only some of a mixture's experts. It must divide --tp-size
    #[arg(long, aliases = ["ep", "expert-parallel-size"], value_name = "N", default_value_t = 1)]
    #[arg(value_parser = count(1, MAX_RANKS as u64))]
    ep_size: usize,
    /// Hosts that the ranks are spread over. Run the same command on each, with its own --node-rank
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1, MAX_RANKS as u64))]
    nnodes: usize,
    /// This host's number. Host 0 serves the requests
    #[arg(long, value_name = "N", default_value_t = 0)]
    node_rank: usize,
    /// With several hosts, the address of host 0 and a TCP port there, at which the ranks meet
    #[arg(long, alias = "nccl-init-addr", value_name = "HOST:PORT", value_parser = parse_address)]
    dist_init_addr: Option<SocketAddr>,
    /// How long the hosts wait for each other at the start
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = parse_seconds)]
    dist_timeout: Duration,
}

impl RankFlags {
    /// The tensor-, pipeline- and expert-parallel sizes.
    pub(crate) fn sizes(&self) -> [usize; 3] {
        [self.tp_size, self.pp_size, self.ep_size]
    }

    /// Fails unless the flags fit together.
    pub fn config(&self) -> anyhow::Result<RankConfig> {
        let Self { tp_size: tp, pp_size: pp, ep_size: ep, nnodes: nodes, node_rank: node, .. } = *self;
        let ranks = tp * pp;
        ensure!(ranks <= MAX_RANKS, "--tp-size {tp} and --pp-size {pp} make {ranks} ranks; the most is {MAX_RANKS}");
        ensure!(
            ranks.is_multiple_of(nodes),
            "--tp-size {tp} times --pp-size {pp} must be a multiple of --nnodes {nodes}: each host has as many ranks"
        );
        ensure!(
            tp.is_multiple_of(ep),
            "--ep-size {ep} must divide --tp-size {tp}: experts are shared out among those ranks"
        );
        ensure!(node < nodes, "--node-rank {node} must be less than --nnodes {nodes}");
        let address = match nodes {
            1 => SocketAddr::from((Ipv4Addr::LOCALHOST, 0)),
            _ => self.dist_init_addr.with_context(|| format!("--nnodes {nodes} needs --dist-init-addr"))?,
        };
        Ok(RankConfig { tp, pp, ep, nodes, node, address, dist_timeout: self.dist_timeout })
    }
}

fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let addresses = text.trim_start_matches("tcp://").to_socket_addrs().map_err(|error| error.to_string())?;
    let address = addresses.min_by_key(SocketAddr::is_ipv6);
    let address = address.filter(|address| !address.ip().is_unspecified() && address.port() != 0);
    address.ok_or_else(|| "it must be an address and a port that the other hosts can dial".into())
}
