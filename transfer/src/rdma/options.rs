//! Chooses which RDMA ports to use, and which GID of each.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Gid, PciSlot, Port};

/// The most ports that a rank uses. Every link has queue pairs on each of them.
const MAX_PORTS: usize = 16;

/// The user's overrides. By default a rank uses the fastest active ports that can be opened, and of those the nearest
/// to its GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RdmaOptions {
    /// Which devices to use.
    pub devices: Devices,
    /// Which port of each device to use.
    pub port: Option<u8>,
    /// Which GID of each port to use.
    pub gid_index: Option<u8>,
    /// The traffic class in the global route header. On RoCE v2 it is the IP header's DSCP and ECN bits.
    pub traffic_class: Option<u8>,
    /// The service level, which is below 16.
    pub service_level: Option<u8>,
}

/// RDMA devices by name. Two ranks pair their devices in the order given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Devices {
    /// The devices of a rank that `by_gpu` does not cover.
    pub common: Vec<String>,
    /// The devices for each GPU, by its ordinal.
    pub by_gpu: BTreeMap<usize, Vec<String>>,
}

/// The GPU that a rank's pool is on.
#[derive(Clone, Debug)]
pub struct Gpu {
    /// Its index among the GPUs that the driver shows.
    pub ordinal: usize,
    /// Its place in the PCI tree.
    pub slot: PciSlot,
}

/// A chosen port, with the settings to use on it.
#[derive(Clone, Debug, PartialEq)]
pub struct PortChoice {
    /// The port, which is active.
    pub port: Port,
    /// The source GID. On InfiniBand it is `None` unless the user chose one.
    pub gid: Option<Gid>,
    /// The traffic class of outgoing packets.
    pub traffic_class: u8,
    /// The service level of outgoing packets.
    pub service_level: u8,
}

/// Tries to open a port's device, and returns why it cannot. A container's sysfs also shows devices that the container
/// was not given.
type TryOpen<'a> = &'a dyn Fn(&Port) -> Result<(), String>;

impl Devices {
    fn of(&self, gpu: Option<&Gpu>) -> Result<&[String], String> {
        match (gpu.and_then(|gpu| self.by_gpu.get(&gpu.ordinal)), gpu) {
            (Some(names), _) => Ok(names),
            _ if self.by_gpu.is_empty() || !self.common.is_empty() => Ok(&self.common),
            (_, Some(gpu)) => Err(format!("--disaggregation-ib-device names no device for GPU {}", gpu.ordinal)),
            (_, None) => Err("--disaggregation-ib-device names devices for GPUs, and this worker is on the CPU".into()),
        }
    }
}

impl RdmaOptions {
    /// Chooses among `ports` for a rank on `gpu`, or says why none will do.
    pub fn choose(&self, ports: &[Port], gpu: Option<&Gpu>, try_open: TryOpen<'_>) -> Result<Vec<PortChoice>, String> {
        if ports.is_empty() {
            return Err("this machine has no RDMA device".into());
        }
        let names = self.devices.of(gpu)?;
        if names.len() > MAX_PORTS {
            return Err(format!("{} RDMA devices are named, and the limit is {MAX_PORTS}", names.len()));
        }
        if names.is_empty() {
            return self.best(ports.iter(), gpu, try_open);
        }
        let best_of = |name: &String| {
            if ports.iter().all(|port| port.device != *name) {
                let mut known: Vec<&str> = ports.iter().map(|port| &*port.device).collect();
                known.dedup();
                return Err(format!("there is no RDMA device {name:?}: this machine has {}", known.join(", ")));
            }
            Ok(self.best(ports.iter().filter(|port| port.device == *name), gpu, try_open)?.swap_remove(0))
        };
        names.iter().map(best_of).collect()
    }

    /// Returns the usable ports that tie for the best score. There is at least one.
    fn best<'a>(
        &self,
        ports: impl Iterator<Item = &'a Port>,
        gpu: Option<&Gpu>,
        try_open: TryOpen<'_>,
    ) -> Result<Vec<PortChoice>, String> {
        let (mut usable, mut faults) = (Vec::new(), Vec::new());
        let (traffic_class, service_level) = (self.traffic_class.unwrap_or(0), self.service_level.unwrap_or(0));
        for port in ports.filter(|port| self.port.is_none_or(|number| number == port.number)) {
            let opened = |gid| try_open(port).map(|()| gid).map_err(|cause| format!("cannot be opened: {cause}"));
            match self.address_of(port).and_then(opened) {
                Ok(gid) => usable.push(PortChoice { port: port.clone(), gid, traffic_class, service_level }),
                Err(fault) => faults.push(format!("{port} {fault}")),
            }
        }
        let rank = |choice: &PortChoice| (choice.score(), gpu.map(|gpu| gpu.slot.proximity(&choice.port.slot)));
        let Some(best) = usable.iter().map(rank).max() else {
            return Err(match self.port {
                Some(number) if faults.is_empty() => format!("there is no RDMA port {number}"),
                _ => faults.join("; "),
            });
        };
        Ok(usable.into_iter().filter(|choice| rank(choice) == best).take(MAX_PORTS).collect())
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
            None => gids.min_by_key(|gid| Reverse(score(gid))).ok_or("has no GID: give it an IP address".into()),
        }
        .map(Some)
    }
}

/// Ranks a GID. A configured address beats the link-local one that every interface has.
fn score(gid: &Gid) -> (bool, bool, bool) {
    (!gid.address.is_unicast_link_local(), gid.is_roce_v2, gid.address.to_ipv4_mapped().is_some())
}

impl PortChoice {
    fn score(&self) -> (bool, u64, bool) {
        let is_configured = self.port.is_infiniband || self.gid.is_some_and(|gid| score(&gid).0);
        (is_configured, self.port.gbps as u64, self.port.is_infiniband)
    }
}

impl std::fmt::Display for PortChoice {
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
        Port {
            device: device.into(),
            number: 1,
            is_adapter: true,
            is_active: true,
            is_infiniband,
            gbps,
            gids,
            slot: PciSlot::default(),
        }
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

    fn names(names: &[&str]) -> Vec<String> {
        names.iter().map(|&name| name.into()).collect()
    }

    fn show(chosen: Result<Vec<PortChoice>, String>) -> String {
        chosen
            .map_or_else(|fault| fault, |choices| Vec::from_iter(choices.iter().map(PortChoice::to_string)).join(" + "))
    }

    fn chosen(devices: &[&str], port: Option<u8>, gid_index: Option<u8>) -> String {
        let devices = Devices { common: names(devices), ..Devices::default() };
        show(RdmaOptions { devices, port, gid_index, ..RdmaOptions::default() }.choose(&machine(), None, &|_| Ok(())))
    }

    #[test]
    fn a_device_that_cannot_be_opened_is_passed_over_unless_it_was_named() {
        let hiding = |hidden: &[&str], named| {
            let try_open = |port: &Port| if hidden.contains(&&*port.device) { Err("no node".into()) } else { Ok(()) };
            let devices = Devices { common: names(named), ..Devices::default() };
            show(RdmaOptions { devices, ..RdmaOptions::default() }.choose(&machine(), None, &try_open))
        };
        assert_eq!(hiding(&["ib0"], &[]), "ib2 port 1 by LID");
        assert!(hiding(&["ib0", "ib2"], &[]).starts_with("eth0 port 1"));
        assert_eq!(hiding(&["ib0"], &["ib2", "ib0"]), "ib0 port 1 cannot be opened: no node");
    }

    #[test]
    fn a_gpu_takes_the_nearest_of_the_fastest_ports() {
        let slot = |path: &str, node| PciSlot { path: path.into(), numa_node: Some(node) };
        let ports = [
            ("ib0", 400.0, slot("pci0/switch0/a/nic", 0)),
            ("ib1", 400.0, slot("pci0/switch1/a/nic", 0)),
            ("ib2", 400.0, slot("pci8/switch0/a/nic", 1)),
            ("ib3", 100.0, slot("pci9/switch0/a/nic", 1)),
        ];
        let ports = ports.map(|(name, gbps, slot)| Port { slot, ..port(name, gbps, &[]) });
        for (slot, expected) in [
            (slot("pci0/switch1/b/gpu", 0), &["ib1"][..]),
            (slot("pci0/switch2/b/gpu", 0), &["ib0", "ib1"]),
            (slot("pci9/switch0/b/gpu", 1), &["ib2"]),
            (PciSlot::default(), &["ib0", "ib1", "ib2"]),
        ] {
            let choices = RdmaOptions::default().choose(&ports, Some(&Gpu { ordinal: 0, slot }), &|_| Ok(())).unwrap();
            assert_eq!(Vec::from_iter(choices.iter().map(|choice| &choice.port.device)), expected);
        }
    }

    #[test]
    fn a_map_gives_each_gpu_its_devices_and_names_one_that_it_lacks() {
        let of = |common, ordinal: Option<usize>| {
            let by_gpu = BTreeMap::from([(0, names(&["ib2"])), (3, names(&["ib2", "ib0"]))]);
            let options = RdmaOptions { devices: Devices { common: names(common), by_gpu }, ..RdmaOptions::default() };
            let gpu = ordinal.map(|ordinal| Gpu { ordinal, slot: PciSlot::default() });
            show(options.choose(&machine(), gpu.as_ref(), &|_| Ok(())))
        };
        assert_eq!(of(&[], Some(3)), "ib2 port 1 by LID + ib0 port 1 by LID");
        assert_eq!([0, 1].map(|gpu| of(&["ib0"], Some(gpu))), ["ib2 port 1 by LID", "ib0 port 1 by LID"]);
        assert!(of(&[], Some(1)).ends_with("no device for GPU 1") && of(&[], None).ends_with("is on the CPU"));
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
        assert_eq!(
            RdmaOptions::default().choose(&[], None, &|_| Ok(())).unwrap_err(),
            "this machine has no RDMA device"
        );
    }
}
