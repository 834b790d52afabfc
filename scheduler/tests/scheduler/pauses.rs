//! When a step waits for pages to move, and for how long.

use std::time::Duration;

use baton_scheduler::Config;

use crate::cluster::{Cluster, Lane, config};
use crate::directed::{is_transfer, request};
use crate::tiers::serve;

const STEP: Duration = Duration::from_millis(12);

/// `answers` answers take steps of [`STEP`]. During one, `arrivals` requests come whose prefix is in L2, and one has a seat.
fn restoring(pauses_for_tiers: bool, answers: u32, arrivals: usize) -> Cluster {
    let max_running = answers as usize + 1;
    let mut cluster =
        Cluster::new([Config { pauses_for_tiers, max_running, host_pages: vec![64], ..config(1, 4, 24) }]);
    let cached = request(0, 17, 1);
    serve(&mut cluster, 0, &cached, None);
    serve(&mut cluster, 0, &request(1, 95, 1), None);
    (0..answers).for_each(|first| _ = cluster.submit(0, &request(2 + first, 1, 12), None));
    finish_step(&mut cluster);
    (0..arrivals).for_each(|_| _ = cluster.submit(0, &cached, None));
    cluster.pass_time(STEP);
    cluster
}

/// Says whether the next step follows at once.
fn finish_step(cluster: &mut Cluster) -> bool {
    let (issued, rank) = (cluster.batches.len(), Lane::Rank(0, 0));
    while cluster.batches.len() == issued && cluster.lanes().contains(&rank) {
        cluster.advance(rank, false);
    }
    cluster.batches.len() > issued
}

#[test]
fn a_step_waits_for_a_restore_only_if_it_may_and_others_queue() {
    for (pauses_for_tiers, arrivals, waits) in [(true, 2, true), (true, 1, false), (false, 2, false)] {
        let mut cluster = restoring(pauses_for_tiers, 2, arrivals);
        assert_eq!(finish_step(&mut cluster), !waits, "{pauses_for_tiers}, {arrivals}");
        cluster.run(is_transfer);
        assert_eq!(cluster.batches.last().unwrap().1.chunks.len(), 2 + usize::from(waits));
        cluster.run(|_| true);
        cluster.assert_clean();
    }
}

#[test]
fn a_slow_restore_is_waited_for_once_and_the_less_the_more_answers_it_delays() {
    for (answers, timeout) in [(1, STEP), (2, STEP), (4, STEP / 2)] {
        let mut cluster = restoring(true, answers, 2);
        assert!(!finish_step(&mut cluster));
        let issued = cluster.batches.len();
        cluster.pass_time(timeout - Duration::from_nanos(1));
        assert_eq!(cluster.batches.len(), issued, "{answers}");
        cluster.pass_time(Duration::from_nanos(1));
        assert_eq!(cluster.batches.len(), issued + 1, "{answers}");
        cluster.pass_time(STEP);
        assert!(finish_step(&mut cluster), "{answers}");
    }
}
