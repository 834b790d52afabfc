//! What one client can and cannot take from the others.

use std::sync::{Arc, Mutex};

use baton_budget::job::{self, Work};
use baton_budget::{Budget, Lane, Limits, MemoryPool, Share};
use baton_request::{ClientId, Failure};
use tokio::sync::oneshot;
use tokio::task::{JoinSet, yield_now};

const MIB: usize = 1 << 20;
const LONG: Work = Work::text(MIB);

/// Shares of a budget that has a single long turn.
fn shares<const N: usize>() -> [Share; N] {
    let budget = Budget::new(Limits { cores: 2, reply_bytes: 100 * MIB });
    std::array::from_fn(|client| budget.share(ClientId(client as u64)))
}

#[tokio::test]
async fn clients_take_turns_in_rotation_however_many_each_asks_for() {
    let ([holder, greedy, modest], order) = (shares(), Arc::new(Mutex::new(Vec::new())));
    let (turn, mut tasks) = (holder.turn(Lane::Long).await, JoinSet::new());
    for share in [&greedy, &greedy, &greedy, &greedy, &modest] {
        // A share that is made anew counts with the client's others.
        let (share, order) = (share.budget().share(share.client()), Arc::clone(&order));
        tasks.spawn(async move {
            let _turn = share.turn(Lane::Long).await;
            order.lock().unwrap().push(share.client().0);
        });
        yield_now().await;
    }
    drop(turn);
    tasks.join_all().await;
    assert_eq!(*order.lock().unwrap(), [1, 2, 1, 1, 1]);
}

#[tokio::test]
async fn an_endless_job_lets_others_run_and_ends_when_its_client_leaves() {
    let ([greedy, modest], (begin, begun), (end, ended)) = (shares(), oneshot::channel(), oneshot::channel());
    let work = move || {
        begin.send(()).unwrap();
        while job::checkpoint(LONG).is_ok() {}
        end.send(()).unwrap();
    };
    let endless = tokio::spawn(async move { greedy.run(Work::json(1), work).await });
    begun.await.unwrap();
    assert_eq!(modest.run(LONG, || job::checkpoint(LONG)).await, Ok(Ok(())));
    endless.abort();
    ended.await.unwrap();
}

#[tokio::test]
async fn short_work_does_not_wait_for_a_long_turn() {
    let [greedy, modest] = shares();
    let _turns = (greedy.turn(Lane::Long).await, greedy.turn(Lane::Short).await);
    assert_eq!(modest.run(Work::json(2000), || job::checkpoint(Work::text(2000))).await, Ok(Ok(())));
}

#[test]
fn no_client_can_take_a_whole_pool_and_small_holds_are_never_refused() {
    let fill = |share: &Share| {
        let hold = share.hold(MemoryPool::Replies);
        while hold.grow(MIB).is_ok() {}
        hold
    };
    let shares = shares::<5>();
    let holds = shares.each_ref().map(fill);
    assert_eq!(holds.each_ref().map(|hold| hold.bytes() / MIB), [80, 16, 3, 1, 0]);
    assert_eq!(shares[0].hold(MemoryPool::Replies).grow(64 << 10), Ok(()));
    let refusal = shares[0].hold(MemoryPool::Replies).grow(MIB);
    assert!(matches!(refusal, Err(Failure::Overloaded(why)) if why.contains("--reply-buffer-size")));
    drop(holds);
    assert_eq!(fill(&shares[4]).bytes(), 80 * MIB);
}

#[tokio::test]
async fn a_job_that_overlooks_a_refusal_fails_all_the_same() {
    let [share] = shares();
    let outcome = share.run(Work::json(1), || _ = job::reserve(512 * MIB)).await;
    assert!(matches!(outcome, Err(Failure::Overloaded(_))));
}

#[tokio::test]
async fn output_that_nobody_takes_holds_no_turn_and_is_not_written() {
    let ([idle, reader], (end, ended)) = (shares(), oneshot::channel());
    let mut unread = idle.spool(move |out| {
        let written = (0..).take_while(|_| out.write_all(&[0; 1024]).is_ok()).count();
        end.send(written).unwrap();
        Ok(())
    });
    let mut taken = 0;
    while taken < 2 * MIB {
        taken += unread.next().await.unwrap().len();
    }
    let text: Vec<u8> = (0..3 * MIB + 5).map(|at| (at % 251) as u8).collect();
    let (expected, mut read) = (text.clone(), Vec::new());
    let mut spool = reader.spool(move |out| out.write_all(&text).map(|()| 7));
    while let Some(chunk) = spool.next().await {
        read.extend(chunk);
    }
    assert!(spool.finish().await == Ok(7) && read == expected);
    drop(unread);
    assert!(ended.await.unwrap() * 1024 < taken + MIB / 4);
}
