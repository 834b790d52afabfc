//! The machine's RDMA ports, as sysfs describes them.

use std::fs;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

/// One port of an RDMA device.
#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    /// The device's name, such as `mlx5_0`.
    pub device: String,
    /// The port's number, from 1.
    pub number: u8,
    /// Whether its device is an InfiniBand or RoCE adapter. iWARP and EFA devices are not.
    pub is_adapter: bool,
    /// Whether it carries traffic.
    pub is_active: bool,
    /// InfiniBand is addressed by LID, and Ethernet (RoCE) by GID.
    pub is_infiniband: bool,
    /// Its rate, in gigabits a second.
    pub gbps: f64,
    /// The entries of its GID table that are in use, by index.
    pub gids: Vec<Gid>,
    /// Its device's place in the PCI tree.
    pub slot: PciSlot,
}

/// A place in the machine's PCI tree. The default is an unknown place.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PciSlot {
    /// The root complex, each bridge, and the device.
    pub(super) path: PathBuf,
    pub(super) numa_node: Option<u32>,
}

impl PciSlot {
    /// The slot of the device at a PCI address such as `0000:1b:00.0`.
    pub fn at(pci_address: &str) -> Self {
        Self::of(&Path::new("/sys/bus/pci/devices").join(pci_address))
    }

    fn of(device: &Path) -> Self {
        let folder = fs::canonicalize(device).unwrap_or_default();
        let path = folder.iter().skip_while(|part| !part.as_encoded_bytes().starts_with(b"pci")).collect();
        Self { path, numa_node: text(&device.join("numa_node")).parse().ok() }
    }

    /// Greater for a shorter path. The same switch beats the same root complex, which beats the same NUMA node.
    pub(super) fn proximity(&self, other: &Self) -> (usize, bool) {
        let shared = self.path.iter().zip(&other.path).take_while(|(ours, theirs)| ours == theirs).count();
        (shared, self.numa_node.is_some() && self.numa_node == other.numa_node)
    }
}

/// One address of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    /// Its index in the port's GID table.
    pub index: u8,
    /// An IPv4 address is in its IPv4-mapped form.
    pub address: Ipv6Addr,
    /// Whether it is carried in UDP, and so can be routed.
    pub is_roce_v2: bool,
}

/// Every port, by device and number.
pub fn ports() -> Vec<Port> {
    ports_under(Path::new("/sys/class/infiniband"))
}

fn ports_under(root: &Path) -> Vec<Port> {
    let mut ports = Vec::new();
    for device in names(root) {
        let folder = root.join(&device);
        for number in numbers(&folder.join("ports")) {
            let port = folder.join(format!("ports/{number}"));
            ports.push(Port {
                device: device.clone(),
                number,
                is_adapter: text(&folder.join("node_type")).starts_with("1:"),
                is_active: text(&port.join("state")).starts_with("4:"),
                is_infiniband: text(&port.join("link_layer")) == "InfiniBand",
                gbps: text(&port.join("rate")).split(' ').next().and_then(|rate| rate.parse().ok()).unwrap_or(0.0),
                gids: numbers(&port.join("gids")).into_iter().filter_map(|index| gid(&port, index)).collect(),
                slot: PciSlot::of(&folder.join("device")),
            });
        }
    }
    ports
}

fn gid(port: &Path, index: u8) -> Option<Gid> {
    let address: Ipv6Addr = text(&port.join(format!("gids/{index}"))).parse().ok()?;
    // An unused entry is all zeros, or on InfiniBand the subnet's prefix alone.
    let is_used = !address.is_unspecified() && address.segments() != [0xfe80, 0, 0, 0, 0, 0, 0, 0];
    is_used.then(|| Gid {
        index,
        address,
        is_roce_v2: text(&port.join(format!("gid_attrs/types/{index}"))) == "RoCE v2",
    })
}

fn text(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_default().trim().to_owned()
}

/// The entries of `folder`, in natural order: `mlx5_2` comes before `mlx5_10`.
fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
    names
}

fn numbers(folder: &Path) -> Vec<u8> {
    names(folder).iter().filter_map(|name| name.parse().ok()).collect()
}

impl std::fmt::Display for Port {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} port {}", self.device, self.number)
    }
}

impl std::fmt::Display for Gid {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let kind = if self.is_roce_v2 { ", RoCE v2" } else { "" };
        write!(f, "GID {} ({}{kind})", self.index, self.address.to_canonical())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_and_their_used_gids_are_read_from_sysfs() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("mlx5_10/node_type", "1: CA"),
            ("mlx5_10/ports/1/state", "4: ACTIVE"),
            ("mlx5_10/ports/1/link_layer", "Ethernet"),
            ("mlx5_10/ports/1/rate", "2.5 Gb/sec (1X SDR)"),
            ("mlx5_10/ports/1/gids/0", "0000:0000:0000:0000:0000:0000:0000:0000"),
            ("mlx5_10/ports/1/gids/3", "0000:0000:0000:0000:0000:ffff:c000:0201"),
            ("mlx5_10/ports/1/gid_attrs/types/3", "RoCE v2"),
            ("devices/pci0000:15/0000:15:01.0/0000:16:00.0/numa_node", "1"),
            ("mlx5_2/node_type", "4: RNIC"),
            ("mlx5_2/ports/2/state", "1: DOWN"),
            ("mlx5_2/ports/2/link_layer", "InfiniBand"),
            ("mlx5_2/ports/2/gids/1", "fe80:0000:0000:0000:0000:0000:0000:0000"),
        ] {
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("{text}\n")).unwrap();
        }
        let slot = PciSlot { path: "pci0000:15/0000:15:01.0/0000:16:00.0".into(), numa_node: Some(1) };
        std::os::unix::fs::symlink(Path::new("../devices").join(&slot.path), root.path().join("mlx5_10/device"))
            .unwrap();
        let [down, up] = &ports_under(root.path())[..] else { panic!("there are two ports") };
        assert_eq!(down.to_string(), "mlx5_2 port 2");
        assert!(down.is_infiniband && !down.is_active && !down.is_adapter && down.gids.is_empty());
        assert!(!up.is_infiniband && up.is_active && up.is_adapter && up.gbps == 2.5);
        assert_eq!(up.gids.iter().map(Gid::to_string).collect::<Vec<_>>(), ["GID 3 (192.0.2.1, RoCE v2)"]);
        assert_eq!((&up.slot, &down.slot), (&slot, &PciSlot::default()));
        assert_eq!(ports_under(&root.path().join("absent")), []);
    }
}
