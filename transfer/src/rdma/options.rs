//! Which ports to use, and which address of each.

use std::cmp::Reverse;

use super::{Gid, Port};

/// A link has queue pairs on every port that it uses.
const MAX_PORTS: usize = 16;

/// Overrides. By default the fastest active ports are used, all of them if several are alike.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RdmaOptions {
    /// Two workers pair their devices off in this order.
    pub devices: Vec<String>,
    /// Of each device.
    pub port: Option<u8>,
    /// Of each port.
    pub gid_index: Option<u8>,
}

/// A port to use.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    /// It is active.
    pub port: Port,
    /// InfiniBand needs none, unless it is routed between subnets.
    pub gid: Option<Gid>,
}

impl RdmaOptions {
    /// Chooses among `ports`, or says why none will do.
    pub fn choose(&self, ports: &[Port]) -> Result<Vec<Choice>, String> {
        if ports.is_empty() {
            return Err("this machine has no RDMA device".into());
        }
        if self.devices.len() > MAX_PORTS {
            return Err(format!("{} RDMA devices are named, and the limit is {MAX_PORTS}", self.devices.len()));
        }
        if self.devices.is_empty() {
            return self.best(ports.iter());
        }
        let best_of = |name: &String| {
            if ports.iter().all(|port| port.device != *name) {
                let mut known: Vec<&str> = ports.iter().map(|port| &*port.device).collect();
                known.dedup();
                return Err(format!("there is no RDMA device {name:?}: this machine has {}", known.join(", ")));
            }
            Ok(self.best(ports.iter().filter(|port| port.device == *name))?.swap_remove(0))
        };
        self.devices.iter().map(best_of).collect()
    }

    /// The ports that tie for first place. There is at least one.
    fn best<'a>(&self, ports: impl Iterator<Item = &'a Port>) -> Result<Vec<Choice>, String> {
        let (mut usable, mut faults) = (Vec::new(), Vec::new());
        for port in ports.filter(|port| self.port.is_none_or(|number| number == port.number)) {
            match self.address_of(port) {
                Ok(gid) => usable.push(Choice { port: port.clone(), gid }),
                Err(fault) => faults.push(format!("{port} {fault}")),
            }
        }
        let Some(best) = usable.iter().map(Choice::merit).max() else {
            return Err(match self.port {
                Some(number) if faults.is_empty() => format!("there is no RDMA port {number}"),
                _ => faults.join("; "),
            });
        };
        Ok(usable.into_iter().filter(|choice| choice.merit() == best).take(MAX_PORTS).collect())
    }

    fn address_of(&self, port: &Port) -> Result<Option<Gid>, String> {
        if !port.is_adapter {
            return Err("is neither InfiniBand nor RoCE".into());
        }
        if !port.is_active {
            return Err("is down".into());
        }
        let gids = port.gids.iter().copied();
        match self.gid_index {
            Some(index) => gids.into_iter().find(|gid| gid.index == index).ok_or(format!("has no GID {index}")),
            None if port.is_infiniband => return Ok(None),
            None => gids.min_by_key(|gid| Reverse(merit(gid))).ok_or("has no GID: give it an IP address".into()),
        }
        .map(Some)
    }
}

/// An address that somebody configured beats one that every interface has.
fn merit(gid: &Gid) -> (bool, bool, bool) {
    (!gid.address.is_unicast_link_local(), gid.is_roce_v2, gid.address.to_ipv4_mapped().is_some())
}

impl Choice {
    fn merit(&self) -> (bool, u64, bool) {
        let is_configured = self.port.is_infiniband || self.gid.is_some_and(|gid| merit(&gid).0);
        (is_configured, self.port.gbps as u64, self.port.is_infiniband)
    }
}

impl std::fmt::Display for Choice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.gid {
            Some(gid) => write!(f, "{} by {gid}", self.port),
            None => write!(f, "{} by LID", self.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port(device: &str, gbps: f64, gids: &[(&str, bool)]) -> Port {
        let gid = |(index, &(address, is_roce_v2)): (u8, &(&str, bool))| Gid {
            index,
            address: address.parse().unwrap(),
            is_roce_v2,
        };
        let (is_infiniband, gids) = (device.starts_with("ib"), (0..).zip(gids).map(gid).collect());
        Port { device: device.into(), number: 1, is_adapter: true, is_active: true, is_infiniband, gbps, gids }
    }

    fn machine() -> Vec<Port> {
        let (local, v4) = ("fe80::1", "::ffff:192.0.2.1");
        vec![
            port("eth0", 25.0, &[(local, false), (local, true), ("2001:db8::1", true), (v4, false), (v4, true)]),
            port("eth1", 800.0, &[(local, true)]),
            port("ib0", 400.0, &[(local, false)]),
            Port { is_active: false, ..port("ib1", 400.0, &[]) },
            port("ib2", 400.0, &[]),
            Port { is_adapter: false, ..port("efa0", 900.0, &[(v4, true)]) },
        ]
    }

    fn chosen(devices: &[&str], port: Option<u8>, gid_index: Option<u8>) -> String {
        let options = RdmaOptions { devices: devices.iter().map(|&name| name.into()).collect(), port, gid_index };
        let show = |choices: Vec<Choice>| choices.iter().map(Choice::to_string).collect::<Vec<_>>().join(" + ");
        options.choose(&machine()).map_or_else(|fault| fault, show)
    }

    #[test]
    fn the_default_is_every_fastest_port_that_is_up_and_configured() {
        assert_eq!(chosen(&[], None, None), "ib0 port 1 by LID + ib2 port 1 by LID");
    }

    #[test]
    fn ethernet_prefers_an_ipv4_roce_v2_address() {
        assert_eq!(chosen(&["eth0"], None, None), "eth0 port 1 by GID 4 (192.0.2.1, RoCE v2)");
    }

    #[test]
    fn overrides_are_followed_in_their_order() {
        assert_eq!(
            chosen(&["ib0", "eth0"], Some(1), Some(0)),
            "ib0 port 1 by GID 0 (fe80::1) + eth0 port 1 by GID 0 (fe80::1)"
        );
    }

    #[test]
    fn an_override_that_cannot_work_is_named() {
        let known = "eth0, eth1, ib0, ib1, ib2, efa0";
        assert_eq!(chosen(&["x"], None, None), format!("there is no RDMA device \"x\": this machine has {known}"));
        assert_eq!(chosen(&["ib0", "ib1"], None, None), "ib1 port 1 is down");
        assert_eq!(chosen(&["efa0"], None, None), "efa0 port 1 is neither InfiniBand nor RoCE");
        assert_eq!(chosen(&["eth1"], None, Some(7)), "eth1 port 1 has no GID 7");
        assert_eq!(chosen(&[], Some(2), None), "there is no RDMA port 2");
        assert_eq!(RdmaOptions::default().choose(&[]).unwrap_err(), "this machine has no RDMA device");
    }
}
