//! NCCL: blocking communicators, all-gather, sums, send and receive. Groups are not modelled.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering;

use super::{Out, context, probes, put, report, with_context};
use crate::device::{Communicator, Device, Handle, Operation, Payload, Work, count};
use crate::fault::{Code, Result, ensure, fault};

const SUM: c_uint = 0;
/// The data types by `ncclDataType_t`, each with the bytes of one value.
const DATA_TYPES: [(&str, usize); 10] = [
    ("i8", 1),
    ("u8", 1),
    ("i32", 4),
    ("u32", 4),
    ("i64", 8),
    ("u64", 8),
    ("f16", 2),
    ("f32", 4),
    ("f64", 8),
    ("bf16", 2),
];

/// An `ncclResult_t`.
#[repr(u32)]
enum Status {
    Success = 0,
    UnhandledCudaError = 1,
    InvalidArgument = 4,
    InvalidUsage = 5,
    RemoteError = 6,
}

impl From<Code> for Status {
    fn from(code: Code) -> Self {
        match code {
            Code::Success => Self::Success,
            Code::InvalidValue | Code::InvalidHandle => Self::InvalidArgument,
            Code::IllegalState => Self::InvalidUsage,
            _ => Self::UnhandledCudaError,
        }
    }
}

/// An `ncclUniqueId`. Here it is the name of the ranks' sockets.
#[repr(C)]
struct UniqueId([u8; 128]);

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(status: c_uint) -> *const c_char {
    match status {
        0 => c"no error",
        1 => c"unhandled cuda error",
        4 => c"invalid argument",
        5 => c"invalid usage",
        6 => c"remote error",
        _ => c"unknown result code",
    }
    .as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_communicator: Handle) -> *const c_char {
    probes::batonSimLastCause()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: Out<UniqueId>) -> Status {
    let (name, mut bytes) = (format!("baton-nccl-{:x}", RandomState::new().hash_one(std::process::id())), [0; 128]);
    bytes[..name.len()].copy_from_slice(name.as_bytes());
    report(put(id, UniqueId(bytes))).into()
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(communicator: Out<Handle>, ranks: c_int, id: UniqueId, rank: c_int) -> Status {
    let connect = || {
        let gpu = context::require_current()?;
        ensure!((0..ranks).contains(&rank), InvalidValue, "there is no rank {rank} among {ranks}");
        let name = CStr::from_bytes_until_nul(&id.0).unwrap_or_default().to_string_lossy();
        ensure!(name.starts_with("baton-nccl-"), InvalidValue, "the id is not from ncclGetUniqueId");
        count(|counts| &mut counts.synchronisations);
        Communicator::connect(&name, ranks as usize, rank as usize, gpu)
    };
    let connected = connect();
    with_context(|device| {
        device.refuse_beside_capture("making a communicator")?;
        put(communicator, device.communicators.add(connected?))
    })
    .into()
}

/// It takes no lock, since it must answer while a call waits.
#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(_communicator: Handle, state: Out<Status>) -> Status {
    let has_failed = probes::NETWORK_FAILED.load(Ordering::Relaxed);
    report(put(state, if has_failed { Status::RemoteError } else { Status::Success })).into()
}

/// NCCL would wait for the graphs to be destroyed. Cancelling calls that have yet to run is not modelled.
#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(communicator: Handle) -> Status {
    with_context(|device| {
        let is_held = device.communicators.get(communicator)?.is_held();
        ensure!(!is_held, IllegalState, "a graph, or work that has not run, still uses the communicator");
        device.communicators.remove(communicator).map(drop)
    })
    .into()
}

fn payload(from: u64, to: u64, count: usize, data_type: c_uint) -> Result<Payload> {
    let known = DATA_TYPES.get(data_type as usize);
    let &(data_type, size) = known.ok_or_else(|| fault!(InvalidValue, "{data_type} is not a data type"))?;
    Ok(Payload { count, data_type, bytes: count * size, from, to })
}

fn submit(device: &mut Device, communicator: Handle, stream: Handle, operation: Operation, payload: Payload) -> Result {
    let Payload { bytes, from, to, .. } = payload;
    let is_captured = device.capture_status(stream)?.is_some();
    let own = device.communicators.get(communicator)?;
    let (call, is_first) = (own.call(operation, payload, is_captured)?, own.is_first(operation, payload));
    match operation {
        Operation::SendTo(_) => device.memory.check(from, bytes)?,
        Operation::ReceiveFrom(_) => device.memory.check(to, bytes)?,
        Operation::Sum => {
            device.memory.check(from, bytes).and(device.memory.check(to, bytes))?;
            ensure!(from == to || from.abs_diff(to) >= bytes as u64, InvalidValue, "the buffers overlap in part");
        }
        Operation::AllGather => {
            let (all, place) = (own.ranks() * bytes, to + (own.rank * bytes) as u64);
            device.memory.check(from, bytes).and(device.memory.check(to, all))?;
            let is_apart = from + bytes as u64 <= to || to + all as u64 <= from;
            ensure!(is_apart || from == place, InvalidValue, "the buffers overlap, and not at the rank's own place");
        }
    }
    if is_first {
        // NCCL connects for an algorithm when it first needs to, and the host waits for that.
        device.refuse_in_capture(stream, "a communicator's first call of a kind and size")?;
        count(|counts| &mut counts.synchronisations);
    }
    device.submit(stream, Work::Nccl(call))
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllGather(
    from: u64,
    to: u64,
    count: usize,
    data_type: c_uint,
    communicator: Handle,
    stream: Handle,
) -> Status {
    let operation = Operation::AllGather;
    with_context(|device| submit(device, communicator, stream, operation, payload(from, to, count, data_type)?)).into()
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllReduce(
    from: u64,
    to: u64,
    count: usize,
    data_type: c_uint,
    reduction: c_uint,
    communicator: Handle,
    stream: Handle,
) -> Status {
    with_context(|device| {
        let payload = payload(from, to, count, data_type)?;
        ensure!(
            reduction == SUM && matches!(payload.data_type, "u32" | "bf16"),
            NotSupported,
            "only sums of u32 and bf16 are modelled"
        );
        submit(device, communicator, stream, Operation::Sum, payload)
    })
    .into()
}

#[unsafe(no_mangle)]
extern "C" fn ncclSend(
    from: u64,
    count: usize,
    data_type: c_uint,
    peer: c_int,
    communicator: Handle,
    stream: Handle,
) -> Status {
    let operation = Operation::SendTo(peer as usize);
    with_context(|device| submit(device, communicator, stream, operation, payload(from, 0, count, data_type)?)).into()
}

#[unsafe(no_mangle)]
extern "C" fn ncclRecv(
    to: u64,
    count: usize,
    data_type: c_uint,
    peer: c_int,
    communicator: Handle,
    stream: Handle,
) -> Status {
    let operation = Operation::ReceiveFrom(peer as usize);
    with_context(|device| submit(device, communicator, stream, operation, payload(0, to, count, data_type)?)).into()
}
