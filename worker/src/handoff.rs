//! The flags that say how a worker hands prompts off.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use baton_daemon::{parse_host, parse_seconds};
use baton_engine::PeerConfig;
use baton_server::{AllowedPeers, PeerRule, Role};
use baton_transfer::protocol::TransportKind;
use baton_transfer::rdma::{Devices, RdmaOptions};
use baton_transfer::{ClusterSecret, TransportChoice};

use crate::RoleSettings;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Hand-off")]
pub(crate) struct HandoffFlags {
    /// The role, as SGLang's launch scripts give it. It must agree with the command
    #[arg(long, value_name = "ROLE", value_parser = ["prefill", "decode", "null"])]
    disaggregation_mode: Option<String>,
    /// The address that other workers reach this one at [default: the one that they dial]
    #[arg(long, value_name = "HOST", value_parser = parse_host)]
    advertise_host: Option<IpAddr>,
    /// How KV pages travel: auto is shm within one host, else RDMA where both ends have it, else TCP; quic is encrypted
    #[arg(long, default_value = "auto", value_parser = ["auto", "tcp", "quic", "rdma", "shm"])]
    transport: String,
    /// The RDMA devices to use: names, such as mlx5_0,mlx5_1, or a map by GPU, such as {"0": "mlx5_0", "1": "mlx5_1"},
    /// or a .json file that holds one [default: of the fastest active ones, the nearest to each rank's GPU]
    #[arg(long, value_name = "NAMES|MAP|FILE", value_parser = parse_devices)]
    disaggregation_ib_device: Vec<Devices>,
    /// The port of each RDMA device [default: its fastest active one]
    #[arg(long, value_name = "N")]
    disaggregation_ib_port: Option<u8>,
    /// The GID of each RDMA port [default: a routable RoCE v2 address]
    #[arg(long, value_name = "N")]
    disaggregation_ib_gid_index: Option<u8>,
    /// The traffic class of RDMA packets; on RoCE v2, four times the DSCP [default: 0]
    #[arg(long, value_name = "N")]
    disaggregation_ib_traffic_class: Option<u8>,
    /// The service level of RDMA packets [default: 0]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..16))]
    disaggregation_ib_service_level: Option<u8>,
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
        let given = || self.disaggregation_ib_device.iter().cloned();
        let rdma = RdmaOptions {
            devices: Devices {
                common: given().flat_map(|devices| devices.common).collect(),
                by_gpu: given().flat_map(|devices| devices.by_gpu).collect(),
            },
            port: self.disaggregation_ib_port,
            gid_index: self.disaggregation_ib_gid_index,
            traffic_class: self.disaggregation_ib_traffic_class,
            service_level: self.disaggregation_ib_service_level,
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

/// Reads the three forms that SGLang takes: a list, a JSON map by GPU, or a file with such a map.
fn parse_devices(text: &str) -> Result<Devices, String> {
    let names = |list: &str| {
        let names: Vec<String> = list.split(',').map(|name| name.trim().to_owned()).collect();
        if names.contains(&String::new()) { Err(format!("{list:?} is not a list of device names")) } else { Ok(names) }
    };
    let map = match text.trim() {
        path if path.ends_with(".json") => baton_text::decode(&std::fs::read(path).map_err(|error| error.to_string())?)
            .ok_or("it is not UTF-8 text")?,
        map if map.starts_with('{') => map.to_owned(),
        list => return Ok(Devices { common: names(list)?, ..Devices::default() }),
    };
    let map: BTreeMap<usize, String> =
        serde_json::from_str(&map).map_err(|error| format!("a map is like {{\"0\": \"mlx5_0,mlx5_1\"}}: {error}"))?;
    if map.is_empty() {
        return Err("the map names no GPU".into());
    }
    let by_gpu = map.into_iter().map(|(gpu, list)| Ok((gpu, names(&list)?))).collect::<Result<_, String>>()?;
    Ok(Devices { by_gpu, ..Devices::default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_are_a_list_or_a_map_by_gpu_or_a_file_that_holds_one() {
        assert_eq!(parse_devices("a, b").unwrap().common, ["a", "b"]);
        let (map, file) = (r#"{"0": "a, b", "7": "c"}"#, tempfile::NamedTempFile::with_suffix(".json").unwrap());
        std::fs::write(&file, map).unwrap();
        let by_gpu = BTreeMap::from([(0, vec!["a".into(), "b".into()]), (7, vec!["c".into()])]);
        for text in [map, file.path().to_str().unwrap()] {
            assert_eq!(parse_devices(text), Ok(Devices { by_gpu: by_gpu.clone(), common: Vec::new() }));
        }
        for text in ["", "a,,b", "{}", "{", r#"{"x": "a"}"#, r#"{"0": ["a"]}"#, r#"{"0": ""}"#, "/absent/map.json"] {
            assert!(parse_devices(text).is_err(), "{text}");
        }
    }
}
