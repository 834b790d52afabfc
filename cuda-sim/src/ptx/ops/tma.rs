//! TMA's copies of a tensor's boxes into shared memory.
//!
//! A copy is made and counted at once. Its bytes may be touched only by threads that then wait on its mbarrier.

use super::{pure, run};
use crate::fault::{Result, ensure};
use crate::ptx::decoder::Decoder;
use crate::ptx::kernel::Action;
use crate::ptx::order::Thread;
use crate::ptx::registers::lanes;
use crate::ptx::shared::{Access, MBARRIER_BYTES, SharedAddress};
use crate::ptx::spaces::Spaces;
use crate::ptx::types::{Space, Type};
use crate::tensor_map::{CHUNK, MAX_RANK, swizzle};

const DESTINATION_ALIGNMENT: usize = 128;

/// `cp.async.bulk`.
pub fn decode(op: &mut Decoder) -> Result<Action> {
    op.needs_sm_90()?;
    op.ignore(&["tile"]);
    if !op.has("prefetch") {
        return load(op);
    }
    op.all(&["L2", "global"])?;
    if op.has("tensor") {
        op.tensor()?;
    } else {
        op.address(Space::Global, CHUNK)?;
        op.source(Type::U32)?;
    }
    cache_policy(op).map(|()| pure(|_, _| {}))
}

fn cache_policy(op: &mut Decoder) -> Result {
    if op.has("L2::cache_hint") { op.source(Type::U64).map(drop) } else { Ok(()) }
}

fn load(op: &mut Decoder) -> Result<Action> {
    op.all(&["tensor", "mbarrier::complete_tx::bytes"])?;
    let (space, source_space) = (op.space(), op.space());
    let is_load = matches!(space, Space::Shared | Space::Cluster) && source_space == Space::Global;
    ensure!(is_load, InvalidPtx, "only TMA's copies from global to shared memory are supported");
    let (to, (map, coordinates), barrier) =
        (op.address(space, CHUNK)?, op.tensor()?, op.address(space, MBARRIER_BYTES)?);
    let multicast = op.has("multicast::cluster").then(|| op.source(Type::Unsigned(16))).transpose()?;
    cache_policy(op)?;
    Ok(run(move |warp, spaces, mask| {
        for lane in lanes(mask) {
            let map = spaces.tensor_map((map.space, warp.addresses(map)[lane]))?;
            let (rank, given) = (map.rank as usize, coordinates.len());
            ensure!(rank == given, LaunchFailed, "{given} coordinates for a tensor of {rank} dimensions");
            let mut corner = [0; MAX_RANK];
            corner.iter_mut().zip(&coordinates).for_each(|(at, from)| *at = (warp.row(from.low)[lane] as i32).into());
            let to = spaces.place((to.space, warp.addresses(to)[lane]), DESTINATION_ALIGNMENT)?;
            let barrier = spaces.place((barrier.space, warp.addresses(barrier)[lane]), MBARRIER_BYTES)?;
            ensure!(to.rank == barrier.rank, LaunchFailed, "the box and its mbarrier are in different blocks");
            let bytes = map.load(corner, |address, line| {
                // SAFETY: `global` vouches for that many bytes.
                unsafe { spaces.global(address, line.len(), false)?.copy_to(line.as_mut_ptr(), line.len()) };
                Ok(())
            })?;
            let ranks = multicast.map_or(1 << to.rank, |ranks| warp.row(ranks.low)[lane] & 0xffff);
            let blocks = spaces.shared.blocks();
            ensure!(
                ranks != 0 && ranks >> blocks == 0,
                LaunchFailed,
                "a multicast to {ranks:#b} among {blocks} blocks"
            );
            for rank in lanes(ranks) {
                let [to, barrier] = [to, barrier].map(|place| SharedAddress { rank, ..place });
                deliver(spaces, Thread::new(warp.index, lane), &bytes, map.swizzle_span as usize, to, barrier)?;
            }
        }
        Ok(())
    }))
}

fn deliver(
    spaces: &mut Spaces,
    issuer: Thread,
    bytes: &[u8],
    span: usize,
    to: SharedAddress,
    barrier: SharedAddress,
) -> Result {
    let (shared, step) = (&mut spaces.shared, spaces.step);
    let barrier = spaces.mbarriers.get(barrier, issuer, shared)?;
    for (offset, chunk) in (to.offset..).step_by(CHUNK).zip(bytes.as_chunks::<CHUNK>().0) {
        let place = SharedAddress { offset: swizzle(offset, span), ..to };
        shared.touch(place, CHUNK, Access::Deliver(barrier.agent), issuer, step)?.copy_from_slice(chunk);
    }
    shared.visit(to.rank, Thread::whole(barrier.agent), step);
    barrier.count(issuer.agent(), 0, -(bytes.len() as i64), &mut shared.order)
}
