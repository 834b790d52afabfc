//! Reliable-connection queue pairs, and the completion queues that serve them.

use std::ffi::{CStr, c_int};
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;

use ibverbs_sys::{ibv_qp_attr_mask as Mask, *};
use serde::{Deserialize, Serialize};

use super::library::Library;
use super::route::PortAddress;
use super::{Device, Handle, Region, RemoteRegion, check};
use crate::secret::random_bytes;

/// A packet is sent again after 4.096 µs << this, about half a second.
const RETRY_TIMEOUT_EXPONENT: u8 = 17;
/// The retry count. Soft-RoCE takes the maximum, 7, to mean for ever.
const RETRY_COUNT: u8 = 6;
/// Set in the id of a chain's last request. The rest of an id is the chain's tag.
const LAST: u64 = 1 << 32;

/// A completion queue, with a descriptor to sleep on.
pub struct CompletionQueue {
    queue: Handle<ibv_cq>,
    channel: Channel,
}

struct Channel {
    handle: Handle<ibv_comp_channel>,
    device: Arc<Device>,
}

/// A work completion of a chain. A chain that fails has one for every request from the failed one on.
pub struct Completion {
    pub tag: u32,
    /// Whether the chain is over, so that no more of it will land.
    pub is_last: bool,
    pub outcome: io::Result<()>,
}

impl CompletionQueue {
    /// `capacity` must cover every request in flight, since each of them completes when its queue pair fails.
    pub fn new(device: &Arc<Device>, capacity: usize) -> io::Result<Arc<Self>> {
        let (library, context) = (device.context.library, device.context.handle.raw());
        // SAFETY: the context is open, and the channel's descriptor is ours.
        unsafe {
            let handle = Handle::new((library.ibv_create_comp_channel)(context), "ibv_create_comp_channel")?;
            let channel = Channel { handle, device: Arc::clone(device) };
            let raw = channel.handle.raw();
            check(libc::fcntl((*raw).fd, libc::F_SETFL, libc::O_NONBLOCK), "fcntl")?;
            let queue = (library.ibv_create_cq)(context, capacity as c_int, null_mut(), raw, 0);
            Ok(Arc::new(Self { queue: Handle::new(queue, "ibv_create_cq")?, channel }))
        }
    }

    /// Becomes readable at the first completion after [`Self::arm`].
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps it open.
        unsafe { BorrowedFd::borrow_raw((*self.channel.handle.raw()).fd) }
    }

    /// Acknowledges pending events, and asks for the next. Earlier completions raise no event, so poll once more.
    pub fn arm(&self) -> io::Result<()> {
        let (library, mut queue, mut unused) = (self.library(), null_mut(), null_mut());
        // SAFETY: the handles are live, and every event is acknowledged, which destroying the queue waits for.
        unsafe {
            while (library.ibv_get_cq_event)(self.channel.handle.raw(), &mut queue, &mut unused) == 0 {
                (library.ibv_ack_cq_events)(queue, 1);
            }
            let notify = self.operations().req_notify_cq.expect("every provider has it");
            check(notify(self.queue.raw(), 0), "ibv_req_notify_cq")
        }
    }

    pub fn poll(&self) -> io::Result<Option<Completion>> {
        let (poll, mut entry) = (self.operations().poll_cq.expect("every provider has it"), ibv_wc::default());
        // SAFETY: the queue is live, and there is room for one entry.
        match unsafe { poll(self.queue.raw(), 1, &mut entry) } {
            0 => return Ok(None),
            1 => {}
            _ => return Err(io::Error::other("ibv_poll_cq failed")),
        }
        let outcome = entry.error().map_or(Ok(()), |(status, _)| {
            // SAFETY: it returns a static string for any number.
            let status = unsafe { CStr::from_ptr((self.library().ibv_wc_status_str)(status)) }.to_string_lossy();
            Err(io::Error::other(format!("{} reports: {status}", self.channel.device.choice.port)))
        });
        Ok(Some(Completion { tag: entry.wr_id() as u32, is_last: entry.wr_id() & LAST != 0, outcome }))
    }

    fn library(&self) -> &'static Library {
        self.channel.device.context.library
    }

    /// The fast verbs are inline functions in C, which call through this table.
    fn operations(&self) -> &ibv_context_ops {
        // SAFETY: the context is open, and its table never changes.
        unsafe { &(*self.channel.device.context.handle.raw()).ops }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs hold it, so they are gone.
        unsafe { (self.library().ibv_destroy_cq)(self.queue.raw()) };
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its queue is gone.
        unsafe { (self.device.context.library.ibv_destroy_comp_channel)(self.handle.raw()) };
    }
}

/// Which way bytes go through a queue pair.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Posts up to this many READs at a time, and lets its peer do nothing.
    Reader(usize),
    /// Lets its peer READ.
    Holder,
}

/// What the other end needs to connect to a queue pair.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct QueuePairInfo {
    number: u32,
    first_packet: u32,
    address: PortAddress,
    mtu: u32,
    /// How many outstanding READs its NIC allows, in its role.
    reads: u8,
}

/// One READ: `len` bytes from `from` in the peer's region to `to` in ours.
#[derive(Clone, Copy)]
pub struct WorkRequest {
    pub from: usize,
    pub to: usize,
    pub len: usize,
}

/// One end of a reliable connection. Once it is dropped, the NIC touches no memory on its behalf.
pub struct QueuePair {
    handle: Handle<ibv_qp>,
    completions: Arc<CompletionQueue>,
    pub info: QueuePairInfo,
}

impl QueuePair {
    pub fn new(completions: &Arc<CompletionQueue>, role: Role) -> io::Result<Self> {
        let device = &completions.channel.device;
        let (depth, reads, access) = match role {
            Role::Reader(depth) => (depth, device.limits.max_qp_init_rd_atom, 0),
            Role::Holder => (1, device.limits.max_qp_rd_atom, ibv_access_flags::IBV_ACCESS_REMOTE_READ.0),
        };
        let mut wanted = ibv_qp_init_attr {
            send_cq: completions.queue.raw(),
            recv_cq: completions.queue.raw(),
            cap: ibv_qp_cap {
                max_send_wr: depth as u32,
                max_recv_wr: 1,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: ibv_qp_type::IBV_QPT_RC,
            ..Default::default()
        };
        let port = device.port()?;
        // SAFETY: the domain and the queue are live, and the pair holds on to them.
        let made = unsafe { (completions.library().ibv_create_qp)(device.domain.raw(), &mut wanted) };
        let handle = Handle::new(made, "ibv_create_qp")?;
        let [a, b, c, ..] = random_bytes();
        let info = QueuePairInfo {
            // SAFETY: the handle is live.
            number: unsafe { (*made).qp_num },
            // Random, so that a late packet of an earlier connection with this number is not taken for one of ours.
            first_packet: u32::from_le_bytes([a, b, c, 0]),
            address: PortAddress::new(&device.choice, &port),
            mtu: port.active_mtu,
            reads: reads.clamp(1, 128) as u8,
        };
        let pair = Self { handle, completions: Arc::clone(completions), info };
        let start = ibv_qp_attr { port_num: device.choice.port.number, qp_access_flags: access, ..Default::default() };
        let fields = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        pair.enter(ibv_qp_state::IBV_QPS_INIT, start, fields).map(|()| pair)
    }

    pub fn connect(&self, peer: &QueuePairInfo) -> io::Result<()> {
        let path = self.info.address.path_to(&self.completions.channel.device.choice, &peer.address)?;
        let reads = self.info.reads.min(peer.reads);
        let settings = ibv_qp_attr {
            ah_attr: path,
            path_mtu: self.info.mtu.min(peer.mtu),
            dest_qp_num: peer.number,
            rq_psn: peer.first_packet,
            sq_psn: self.info.first_packet,
            max_dest_rd_atomic: reads,
            max_rd_atomic: reads,
            timeout: RETRY_TIMEOUT_EXPONENT,
            retry_cnt: RETRY_COUNT,
            ..Default::default()
        };
        let route = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN;
        let receiving = Mask::IBV_QP_RQ_PSN | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER;
        self.enter(ibv_qp_state::IBV_QPS_RTR, settings, route | receiving)?;
        let resending = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        self.enter(ibv_qp_state::IBV_QPS_RTS, settings, resending | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC)
    }

    /// Ends the connection. What is in flight completes with an error.
    pub fn halt(&self) -> io::Result<()> {
        self.enter(ibv_qp_state::IBV_QPS_ERR, ibv_qp_attr::default(), Mask(0))
    }

    fn enter(&self, qp_state: ibv_qp_state::Type, settings: ibv_qp_attr, fields: Mask) -> io::Result<()> {
        let (mut settings, fields) = (ibv_qp_attr { qp_state, ..settings }, (fields | Mask::IBV_QP_STATE).0 as c_int);
        // SAFETY: the handle is live.
        let status = unsafe { (self.completions.library().ibv_modify_qp)(self.handle.raw(), &mut settings, fields) };
        check(status, "ibv_modify_qp")
    }

    /// Posts `chain`, which is not empty, with one call. If all goes well, only its last READ has a completion.
    ///
    /// # Safety
    /// Nothing else may use the bytes that it fills until it is over or this pair is dropped, even if this fails.
    pub unsafe fn read(&self, tag: u32, from: RemoteRegion, to: &Region, chain: &[WorkRequest]) -> io::Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.post(ibv_wr_opcode::IBV_WR_RDMA_READ, tag, from, to, chain) }
    }

    /// Posts a WRITE, which no peer may do.
    #[cfg(test)]
    pub fn write(&self, tag: u32, theirs: RemoteRegion, ours: &Region, chain: &[WorkRequest]) -> io::Result<()> {
        // SAFETY: a WRITE changes nothing on this side.
        unsafe { self.post(ibv_wr_opcode::IBV_WR_RDMA_WRITE, tag, theirs, ours, chain) }
    }

    unsafe fn post(
        &self,
        opcode: u32,
        tag: u32,
        theirs: RemoteRegion,
        ours: &Region,
        chain: &[WorkRequest],
    ) -> io::Result<()> {
        let mut parts: Vec<ibv_sge> = chain.iter().map(|work| ours.part(work.to, work.len)).collect();
        let mut requests = vec![ibv_send_wr::default(); chain.len()];
        let (first, mut refused) = (requests.as_mut_ptr(), null_mut());
        for (index, work) in chain.iter().enumerate() {
            let is_last = index + 1 == chain.len();
            let mut request = ibv_send_wr {
                wr_id: u64::from(tag) | if is_last { LAST } else { 0 },
                next: if is_last { null_mut() } else { first.wrapping_add(index + 1) },
                sg_list: parts.as_mut_ptr().wrapping_add(index),
                num_sge: 1,
                opcode,
                send_flags: if is_last { ibv_send_flags::IBV_SEND_SIGNALED.0 } else { 0 },
                ..Default::default()
            };
            request.wr.rdma.remote_addr = theirs.address.wrapping_add(work.from as u64);
            request.wr.rdma.rkey = theirs.key;
            // SAFETY: there is one request for each of `chain`.
            unsafe { first.add(index).write(request) };
        }
        assert!(!chain.is_empty(), "a chain has a last request");
        let post = self.completions.operations().post_send.expect("every provider has it");
        // SAFETY: the verb copies the lists, and the caller answers for the memory that they name.
        check(unsafe { post(self.handle.raw(), first, &mut refused) }, "ibv_post_send")
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        let status = unsafe { (self.completions.library().ibv_destroy_qp)(self.handle.raw()) };
        // A device that was removed answers EIO, and writes no more.
        if status != libc::EIO
            && let Err(error) = check(status, "ibv_destroy_qp")
        {
            tracing::error!(
                "stopping, because the NIC could still write to pages that are about to be reused: {error}"
            );
            std::process::abort();
        }
    }
}
