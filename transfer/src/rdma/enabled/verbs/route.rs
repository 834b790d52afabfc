//! How one port addresses another.

use std::io;

use ibverbs_sys::{ibv_ah_attr, ibv_gid, ibv_global_route, ibv_port_attr};
use serde::{Deserialize, Serialize};

use crate::rdma::{Gid, PortChoice};

/// `IBV_QPF_GRH_REQUIRED`, among a port's flags. A virtual function of an InfiniBand adapter may have it.
const GRH_REQUIRED: u8 = 1;

/// What a port tells its peer.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PortAddress {
    /// `None` on RoCE.
    lid: Option<u16>,
    gid: Option<[u8; 16]>,
    /// Whether packets to and from it must have a global route header.
    needs_header: bool,
}

/// The GID to send from. An InfiniBand port gives one too, in case its peer needs a global route header.
fn gid_of(choice: &PortChoice) -> Option<Gid> {
    choice.gid.or(choice.port.gids.first().copied())
}

impl PortAddress {
    pub fn new(choice: &PortChoice, port: &ibv_port_attr) -> Self {
        Self {
            lid: choice.port.is_infiniband.then_some(port.lid),
            gid: gid_of(choice).map(|gid| gid.address.octets()),
            // The traffic class is in that header.
            needs_header: choice.gid.is_some() || choice.traffic_class != 0 || port.flags & GRH_REQUIRED != 0,
        }
    }

    /// The address handle attributes for the path from `choice`, which has this address, to `peer`. Both ends agree on
    /// whether there is a global route header.
    pub fn path_to(&self, choice: &PortChoice, peer: &Self) -> io::Result<ibv_ah_attr> {
        if self.lid.is_some() != peer.lid.is_some() {
            return Err(io::Error::other("one end is on InfiniBand and the other on RoCE"));
        }
        let (dlid, sl, port_num) = (peer.lid.unwrap_or(0), choice.service_level, choice.port.number);
        let path = ibv_ah_attr { dlid, sl, port_num, ..Default::default() };
        if !self.needs_header && !peer.needs_header {
            return Ok(path);
        }
        let (own, raw) = (gid_of(choice).zip(peer.gid))
            .ok_or_else(|| io::Error::other("one end needs a global route header, and one has no GID"))?;
        let (dgid, sgid_index, traffic_class) = (ibv_gid { raw }, own.index, choice.traffic_class);
        let grh = ibv_global_route { dgid, sgid_index, traffic_class, hop_limit: 255, flow_label: 0 };
        Ok(ibv_ah_attr { grh, is_global: 1, ..path })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rdma::{PciSlot, Port};

    /// A port whose LID, and the last byte of whose GID, is `number`.
    fn end(is_infiniband: bool, number: u16, flags: u8, traffic_class: u8) -> (PortChoice, PortAddress) {
        let gid = Gid { index: 3, address: [0xfe80, 0, 0, 0, 0, 0, 0, number].into(), is_roce_v2: !is_infiniband };
        let (device, gids, slot) = ("mlx5_0".into(), vec![gid], PciSlot::default());
        let port =
            Port { device, number: 1, is_adapter: true, is_active: true, is_infiniband, gbps: 400.0, gids, slot };
        let choice = PortChoice { port, gid: (!is_infiniband).then_some(gid), traffic_class, service_level: 5 };
        let address = PortAddress::new(&choice, &ibv_port_attr { lid: number, flags, ..Default::default() });
        (choice, address)
    }

    /// The path's LID and service level. If it has a header, also the peer GID's last byte, the source GID's index and
    /// the traffic class.
    fn path(from: &(PortChoice, PortAddress), to: &(PortChoice, PortAddress)) -> (u16, u8, Option<(u8, u8, u8)>) {
        let ibv_ah_attr { dlid, sl, is_global, grh, .. } = from.1.path_to(&from.0, &to.1).unwrap();
        // SAFETY: any bytes are a GID.
        (dlid, sl, (is_global == 1).then_some((unsafe { grh.dgid.raw[15] }, grh.sgid_index, grh.traffic_class)))
    }

    #[test]
    fn infiniband_has_a_global_route_header_both_ways_if_either_port_needs_one() {
        let (plain, virtual_function, classed) =
            (end(true, 1, 0, 0), end(true, 2, GRH_REQUIRED, 0), end(true, 4, 0, 96));
        assert_eq!(path(&plain, &plain), (1, 5, None));
        assert_eq!(path(&plain, &virtual_function), (2, 5, Some((2, 3, 0))));
        assert_eq!(path(&virtual_function, &plain), (1, 5, Some((1, 3, 0))));
        assert_eq!(path(&classed, &plain), (1, 5, Some((1, 3, 96))));
    }

    #[test]
    fn roce_always_has_the_header_and_cannot_reach_infiniband() {
        let (roce, infiniband) = (end(false, 7, 0, 106), end(true, 1, GRH_REQUIRED, 0));
        assert_eq!(path(&roce, &roce), (0, 5, Some((7, 3, 106))));
        assert!(
            roce.1.path_to(&roce.0, &infiniband.1).is_err() && infiniband.1.path_to(&infiniband.0, &roce.1).is_err()
        );
    }
}
