//! Barriers of a warp, a block and a cluster, and mbarriers.

use super::access::ORDERINGS;
use super::run;
use crate::fault::{Result, ensure};
use crate::ptx::barriers::{Arrival, Scope};
use crate::ptx::decoder::Decoder;
use crate::ptx::kernel::Action;
use crate::ptx::order::Thread;
use crate::ptx::registers::{ALL, LANES, lanes};
use crate::ptx::shared::MBARRIER_BYTES;
use crate::ptx::types::{Space, Type};

/// Computes the result of `bar.red` from the number of threads that voted yes and the number that arrived.
type Reduction = fn(u32, u32) -> u32;

pub fn decode(op: &mut Decoder) -> Result<Action> {
    op.ignore(&["cta", "aligned"]);
    match op.any(&["warp", "cluster"]) {
        Some("warp") => of_warp(op),
        Some(_) => of_cluster(op),
        None => of_block(op),
    }
}

fn of_warp(op: &mut Decoder) -> Result<Action> {
    op.all(&["sync"])?;
    Ok(Action::Together(
        op.source(Type::U32)?,
        Box::new(|warp, spaces, _| {
            spaces.shared.order.sync_warp(warp.index);
            Ok(())
        }),
    ))
}

fn of_block(op: &mut Decoder) -> Result<Action> {
    let verb = op.one(&["sync", "arrive", "red"])?;
    let (will_wait, reduces) = (verb != "arrive", verb == "red");
    let destination = reduces.then(|| op.destination()).transpose()?;
    let id = op.source(Type::U32)?;
    let count =
        (!will_wait || op.remaining().len() > usize::from(reduces)).then(|| op.source(Type::U32)).transpose()?;
    let reduction = match destination {
        Some(destination) => Some((destination, reduction(op)?, op.predicate()?)),
        None => None,
    };
    Ok(Action::Meet(Box::new(move |warp, spaces, mask| {
        let (scope, order) = (Scope::Block, &mut spaces.shared.order);
        if !spaces.barriers.has_arrived(warp.index, scope) {
            let count = count.map(|count| warp.uniform(count, mask)).transpose()?.map(|count| count as usize);
            let is_whole_warps = count.is_none_or(|count| count > 0 && count.is_multiple_of(LANES));
            ensure!(is_whole_warps, LaunchFailed, "a barrier counts whole warps, not {} threads", count.unwrap_or(0));
            let (id, expected) = (warp.uniform(id, mask)? as usize, count.map(|count| count / LANES));
            let yes = reduction.map_or(0, |(_, _, vote)| (warp.test(vote) & mask).count_ones());
            let arrival = Arrival { scope, id, expected, will_wait, threads: mask.count_ones(), yes };
            return spaces.barriers.arrive(warp.index, arrival, order).map(|()| !will_wait);
        }
        let Some(arrivals) = spaces.barriers.pass(warp.index, scope, order) else { return Ok(false) };
        if let Some((destination, reduction, _)) = reduction {
            warp.row_mut(destination.low).fill(reduction(arrivals.yes, arrivals.threads));
        }
        Ok(true)
    })))
}

fn reduction(op: &mut Decoder) -> Result<Reduction> {
    op.ty()?;
    Ok(match op.one(&["popc", "and", "or"])? {
        "popc" => |yes, _| yes,
        "and" => |yes, arrived| if yes == arrived { ALL } else { 0 },
        _ => |yes, _| if yes > 0 { ALL } else { 0 },
    })
}

fn of_cluster(op: &mut Decoder) -> Result<Action> {
    op.needs_sm_90()?;
    op.ignore(ORDERINGS);
    let (scope, waits) = (Scope::Cluster, op.one(&["arrive", "wait"])? == "wait");
    Ok(Action::Meet(Box::new(move |warp, spaces, _| {
        let (barriers, order) = (&mut spaces.barriers, &mut spaces.shared.order);
        let takes_turns = barriers.has_arrived(warp.index, scope) == waits;
        ensure!(takes_turns, LaunchFailed, "a warp must arrive at the cluster's barrier and wait at it by turns");
        if waits {
            return Ok(barriers.pass(warp.index, scope, order).is_some());
        }
        let arrival = Arrival { scope, id: 0, expected: None, will_wait: true, threads: 0, yes: 0 };
        barriers.arrive(warp.index, arrival, order).map(|()| true)
    })))
}

pub fn mbarrier(op: &mut Decoder) -> Result<Action> {
    op.needs_sm_90()?;
    op.ignore(ORDERINGS);
    op.all(&["b64"])?;
    let space = op.space();
    match op.any(&["init", "inval", "try_wait"]) {
        None => count(op, space),
        Some(_) if space == Space::Cluster => Err(op.unknown()),
        Some("try_wait") => try_wait(op, space),
        Some(verb) => {
            let address = op.address(space, MBARRIER_BYTES)?;
            let expected = (verb == "init").then(|| op.source(Type::U32)).transpose()?;
            Ok(run(move |warp, spaces, mask| {
                let addresses = warp.addresses(address);
                for lane in lanes(mask) {
                    let place = spaces.place((address.space, addresses[lane]), MBARRIER_BYTES)?;
                    spaces.shared.set_mbarrier(
                        place,
                        expected.is_some(),
                        Thread::new(warp.index, lane),
                        spaces.step,
                    )?;
                    if let Some(expected) = expected {
                        spaces.mbarriers.init(place, warp.row(expected.low)[lane].into(), &spaces.shared.order)?;
                    }
                }
                Ok(())
            }))
        }
    }
}

/// `arrive`, `expect_tx`, or both.
fn count(op: &mut Decoder, space: Space) -> Result<Action> {
    let (arrives, expects) = (op.has("arrive"), op.has("expect_tx"));
    if arrives {
        // The phase's token, which only a wait without `.parity` could use.
        op.destination()?;
    } else if !expects {
        return Err(op.unknown());
    }
    let address = op.address(space, MBARRIER_BYTES)?;
    let bytes = if expects { op.source(Type::U32)? } else { op.builder.constant(0) };
    let has_count = !expects && !op.remaining().is_empty();
    let arrivals = if has_count { op.source(Type::U32)? } else { op.builder.constant(arrives.into()) };
    Ok(run(move |warp, spaces, mask| {
        let addresses = warp.addresses(address);
        for lane in lanes(mask) {
            let place = spaces.place((address.space, addresses[lane]), MBARRIER_BYTES)?;
            let [arrivals, bytes] = [arrivals, bytes].map(|register| warp.row(register.low)[lane].into());
            let barrier = spaces.mbarriers.get(place, Thread::new(warp.index, lane), &spaces.shared)?;
            barrier.count(warp.index, arrivals, bytes, &mut spaces.shared.order)?;
        }
        Ok(())
    }))
}

/// A first try may fail, as on a GPU. A second lets the other warps run until the phase ends.
fn try_wait(op: &mut Decoder, space: Space) -> Result<Action> {
    op.all(&["parity"])?;
    let (destination, address, parity) = (op.destination()?, op.address(space, MBARRIER_BYTES)?, op.source(Type::U32)?);
    if !op.remaining().is_empty() {
        // A hint of how long to wait.
        op.source(Type::U32)?;
    }
    Ok(Action::Wait(Box::new(move |warp, spaces, mask| {
        let (addresses, parities) = (warp.addresses(address), *warp.row(parity.low));
        let (mut last, mut awaited) = (None, None);
        for lane in lanes(mask) {
            let asked = Some((addresses[lane], parities[lane]));
            if std::mem::replace(&mut last, asked) == asked {
                continue;
            }
            let (place, parity) = (spaces.place((address.space, addresses[lane]), MBARRIER_BYTES)?, parities[lane]);
            ensure!(parity <= 1, LaunchFailed, "a parity of {parity}");
            let barrier = spaces.mbarriers.get(place, Thread::new(warp.index, lane), &spaces.shared)?;
            if !barrier.try_wait(warp.index, parity, &mut spaces.shared.order) {
                awaited = Some(place);
            }
        }
        let is_first_try = std::mem::replace(&mut warp.awaited, awaited).is_none();
        warp.set_predicate(destination, if awaited.is_none() { ALL } else { 0 }, mask);
        Ok(awaited.is_none() || is_first_try)
    })))
}
