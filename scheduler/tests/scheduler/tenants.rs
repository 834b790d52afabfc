//! What tenants get of a worker that is full, and what priorities do within one.

use baton_batch::Chunk;
use baton_request::{Event as Output, Failure, Request};
use baton_scheduler::{Config, Policies, PriorityPolicy, RequestId};

use crate::cluster::{Cluster, config};
use crate::directed::{request, started};

/// A request of `tenant` that shares no page with any of another `salt`.
fn of(tenant: &str, salt: usize, len: u32, max_tokens: u32) -> Request {
    let mut request = request(0, len, max_tokens);
    request.namespace.cache_salt = salt.to_string();
    request.namespace.confine_to(tenant);
    request
}

fn has_token(cluster: &Cluster, id: RequestId) -> bool {
    cluster.outputs[&id].iter().any(|output| matches!(output, Output::Token(_)))
}

fn run_until(cluster: &mut Cluster, is_done: impl Fn(&Cluster) -> bool) {
    while !is_done(cluster) {
        // Checks come last among the lanes, and a token waits for its own.
        cluster.advance(*cluster.lanes().last().unwrap(), false);
    }
}

/// The rows of all steps from now until the first token of `request`.
fn rows_until_first_token(cluster: &mut Cluster, request: &Request) -> usize {
    let (before, id) = (cluster.batches.len(), cluster.submit(0, request, None));
    run_until(cluster, |cluster| has_token(cluster, id));
    // The last batch was issued after that token.
    let batches = &cluster.batches[before..cluster.batches.len() - 1];
    batches.iter().flat_map(|(_, batch)| &batch.chunks).map(Chunk::rows).sum()
}

fn cached(cluster: &mut Cluster, request: &Request) -> u32 {
    let id = cluster.submit(0, request, None);
    cluster.run(|_| true);
    let cached = started(cluster, id).cached;
    cached.device + cached.host
}

#[test]
fn a_flood_of_prompts_or_of_answers_at_most_doubles_the_work_before_another_tenants_first_token() {
    for (len, max_tokens) in [(200, 1), (8, 200)] {
        for quiet_len in [5, 40, 160] {
            let mut cluster = Cluster::new([config(1, 4, 400)]);
            let flood = Vec::from_iter((0..30).map(|salt| of("flood", salt, len, max_tokens)));
            let ids = Vec::from_iter(flood.iter().map(|request| cluster.submit(0, request, None)));
            run_until(&mut cluster, |cluster| cluster.batches.len() >= 20);
            let rows = rows_until_first_token(&mut cluster, &of("quiet", 0, quiet_len, 2));
            assert!(
                rows <= 2 * quiet_len as usize,
                "{rows} rows for {quiet_len} tokens, beside {len} and {max_tokens}"
            );
            cluster.run(|_| true);
            ids.iter().zip(&flood).for_each(|(&id, request)| cluster.assert_answer(id, request, false));
            cluster.assert_clean();
        }
    }
}

#[test]
fn a_flood_leaves_another_tenants_prefix_in_l1_and_in_l2() {
    // In the second case the prefix is more than running requests leave of L1.
    for (len, host_pages, in_l1) in [(41, 0, true), (121, 100, false)] {
        let mut cluster = Cluster::new([Config { host_pages: vec![host_pages], ..config(1, 4, 48) }]);
        let quiet = of("quiet", 0, len, 1);
        assert_eq!(cached(&mut cluster, &quiet), 0);
        (0..40).for_each(|salt| _ = cluster.submit(0, &of("flood", salt, 50, 10), None));
        cluster.run(|_| true);
        let id = cluster.submit(0, &quiet, None);
        cluster.run(|_| true);
        let hit = started(&cluster, id).cached;
        assert_eq!((hit.device + hit.host, hit.host == 0), (len - 1, in_l1));
    }
}

#[test]
fn a_tenant_past_its_cache_share_loses_its_pages_before_older_ones_of_others() {
    for (cache_share, kept) in [(None, 40), (Some(0.1), 20)] {
        let mut cluster = Cluster::new([config(1, 4, 48)]);
        let capped = Request { cache_share, ..of("capped", 0, 41, 1) };
        cached(&mut cluster, &of("other", 0, 121, 1));
        cached(&mut cluster, &capped);
        cached(&mut cluster, &of("other", 1, 61, 1));
        assert_eq!(cached(&mut cluster, &capped), kept);
    }
}

#[test]
fn a_full_queue_refuses_only_the_tenant_that_fills_it() {
    let mut cluster = Cluster::new([Config { max_queued: 4, ..config(1, 4, 400) }]);
    (0..8).for_each(|salt| _ = cluster.submit(0, &of("flood", salt, 9, 9), None));
    let check = |tenant| cluster.nodes[0].scheduler.check(&of(tenant, 9, 9, 9));
    assert!(matches!((check("flood"), check("quiet")), (Err(Failure::Overloaded(_)), Ok(_))));
}

fn with_priorities(low_values_first: bool) -> Cluster {
    let priority = Some(PriorityPolicy { low_values_first, preemption_threshold: 10 });
    Cluster::new([Config {
        max_running: 1,
        policies: Policies { priority, ..Policies::default() },
        ..config(1, 4, 99)
    }])
}

#[test]
fn the_most_urgent_request_goes_first_and_preempts_only_past_the_threshold() {
    for (low_values_first, priorities, order, preemptions) in [
        (false, [0, 1, 10], [0, 2, 1], 0),
        (false, [0, 1, 11], [2, 1, 0], 1),
        (true, [0, 1, 11], [0, 1, 2], 0),
        (true, [i32::MAX, i32::MIN, 0], [1, 2, 0], 1),
    ] {
        let mut cluster = with_priorities(low_values_first);
        let requests = [0, 1, 2].map(|salt| Request { priority: priorities[salt], ..of("one", salt, 9, 20) });
        let ids = requests.each_ref().map(|request| cluster.submit(0, request, None));
        let has_ended =
            |cluster: &Cluster, at: usize| matches!(cluster.outputs[&ids[at]].last(), Some(Output::Finished(_)));
        for (ended, next) in order.into_iter().enumerate() {
            run_until(&mut cluster, |cluster| has_ended(cluster, next));
            assert_eq!((0..3).filter(|&at| has_ended(&cluster, at)).count(), ended + 1, "{priorities:?}");
        }
        assert_eq!(cluster.nodes[0].scheduler.stats().counters.preemptions, preemptions);
        ids.iter().zip(&requests).for_each(|(&id, request)| cluster.assert_answer(id, request, false));
    }
}

#[test]
fn a_priority_takes_nothing_from_another_tenant_and_is_refused_unless_it_is_enabled() {
    let (mut cluster, urgent) = (with_priorities(false), Request { priority: 99, ..of("other", 0, 9, 20) });
    cluster.submit(0, &of("one", 0, 9, 20), None);
    cluster.submit(0, &urgent, None);
    cluster.run(|_| true);
    assert_eq!(cluster.nodes[0].scheduler.stats().counters.preemptions, 0);
    let refusal = Cluster::new([config(1, 4, 99)]).nodes[0].scheduler.check(&urgent).unwrap_err();
    assert!(refusal.to_string().contains("--enable-priority-scheduling"));
}

#[test]
fn a_prefill_worker_counts_a_tenants_answers_against_its_next_prompts() {
    let mut cluster = crate::directed::pair(400);
    let submit = |cluster: &mut Cluster, request: Request| cluster.submit(1, &request, Some(0));
    (1..4).for_each(|salt| _ = submit(&mut cluster, of("quiet", salt, 40, 1)));
    cluster.run(|_| true);
    let answer = submit(&mut cluster, of("flood", 0, 8, 900));
    run_until(&mut cluster, |cluster| cluster.outputs.get(&answer).is_some_and(|outputs| outputs.len() > 300));
    let before = cluster.batches.len();
    let [_, _, quiet] =
        [of("flood", 1, 40, 1), of("flood", 2, 40, 1), of("quiet", 4, 33, 1)].map(|it| submit(&mut cluster, it));
    cluster.run(|lane| matches!(lane, crate::cluster::Lane::Room(..)));
    run_until(&mut cluster, |cluster| has_token(cluster, quiet));
    let prefill_steps = cluster.batches[before..].iter().filter(|(node, _)| *node == 0);
    let rows = Vec::from_iter(prefill_steps.map(|(_, batch)| batch.rows()).take(3));
    assert_eq!(rows, [4, 16, 16]);
}
