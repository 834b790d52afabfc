//! A router follows real workers' caches.

use serde_json::Value;

use crate::harness::{Api, Process, bits, eventually, pid, prompt, sampled};
use crate::hints_rig::{PAGE, TestNamespace, served};

/// One of the router's metrics, for each worker in the order of `/status`.
pub async fn per_worker(router: &Api, name: &str) -> Vec<u64> {
    let text = router.get("/metrics").await.1;
    let value = |worker: &Value| {
        let series = format!("baton_router_worker_{name}{{role={},worker={}}} ", worker["role"], worker["url"]);
        let value = text.lines().find_map(|line| line.strip_prefix(&series));
        value.unwrap_or_else(|| panic!("no {series} in:\n{text}")).parse().unwrap()
    };
    router.workers().await.iter().map(value).collect()
}

/// Waits until the index has as many pages for each worker as its L1 does, and gives those numbers.
async fn until_indexed(router: &Api) -> Vec<u64> {
    router.assert_clean().await;
    let cached: Vec<u64> = router.workers().await.iter().map(|it| it["pages"]["cached"].as_u64().unwrap()).collect();
    eventually(&format!("the index has {cached:?}"), async || per_worker(router, "indexed_pages").await == cached)
        .await;
    cached
}

#[tokio::test]
async fn next_turns_find_their_pages_under_cache_aware_and_not_under_round_robin() {
    let mut answers = Vec::new();
    for (policy, expected) in [("cache_aware", [192, 0, 0, 0]), ("round_robin", [0; 4])] {
        let cluster = Process::up(&format!("--prefill 2 --decode 2 --policy {policy}")).await;
        // With an odd number of conversations, taking turns sends each to the other pair of workers.
        for seed in 0..3 {
            cluster.generate(&sampled(&prompt(seed, 200), 4)).await;
            cluster.assert_clean().await;
        }
        if policy == "cache_aware" {
            assert_eq!(until_indexed(&cluster).await, [24, 12, 24, 12]);
        }
        for seed in 0..3 {
            let reply = cluster.generate(&sampled(&prompt(seed, 300), 4)).await;
            assert_eq!(served(&reply), expected, "{policy}");
            answers.push(bits(&reply));
        }
    }
    assert_eq!(answers[..3], answers[3..]);
}

#[tokio::test]
async fn a_router_that_starts_late_has_a_tenants_pages_fetched_from_their_holder_and_no_others() {
    let (holder, fresh) = (Process::worker("decode", "").await, Process::worker("decode", "").await);
    let (owner, document) = (TestNamespace("租户-A", "adapter-7"), prompt(1, 1000));
    // So small a part of the prompt is not worth going to.
    holder.generate(&owner.body(&document[..7 * PAGE + 1])).await;
    let cold = bits(&fresh.generate(&owner.body(&document)).await);
    fresh.flush().await;
    assert_eq!(holder.get("/internal/cache_feed").await.0, 401);

    for (space, fetched) in
        [(TestNamespace("租户-B", "adapter-7"), 0), (TestNamespace("租户-A", ""), 0), (owner, 7 * PAGE as u64)]
    {
        // Among equals, a new router starts with its first worker.
        let router = Process::router(&[], &[&fresh, &holder]).await;
        assert_eq!(until_indexed(&router).await[1], 7);
        let reply = router.generate(&space.body(&document)).await;
        assert_eq!((served(&reply), bits(&reply)), ([0, 0, 0, fetched], cold.clone()), "{space:?}");
        assert_eq!(per_worker(&router, "requests_total").await, [1, 0]);
        assert_eq!(router.get("/metrics").await.1.contains("baton_router_hints_total"), fetched > 0, "{space:?}");
    }
}

#[tokio::test]
async fn the_index_follows_evictions_a_flush_and_a_restart() {
    let cluster = Process::up("--max-total-tokens 512").await;
    for seed in 0..20 {
        cluster.generate(&sampled(&prompt(seed, 200), 4)).await;
    }
    assert!(until_indexed(&cluster).await.iter().all(|pages| (24..=32).contains(pages)));
    cluster.flush().await;
    assert_eq!(until_indexed(&cluster).await, [0, 0]);

    cluster.generate(&sampled(&prompt(0, 200), 4)).await;
    assert_eq!(until_indexed(&cluster).await, [12, 12]);
    Process::signal(pid(&cluster.workers().await[0]), libc::SIGKILL);
    eventually("prefill is back", async || per_worker(&cluster, "snapshots_total").await == [2, 1]).await;
    assert_eq!(until_indexed(&cluster).await, [0, 12]);

    // The new prefill worker is told that decode has the start, and computes only the rest.
    cluster.generate(&sampled(&prompt(0, 300), 4)).await;
    assert_eq!(cluster.metric("prefill", "baton_peer_fetch_tokens_total").await, 192);
    assert_eq!(cluster.metric("prefill", "baton_computed_tokens_total").await, 299 - 192);
    assert_eq!(until_indexed(&cluster).await, [18, 18]);
}

#[tokio::test]
async fn baton_up_warns_of_nothing_when_it_is_told_to_end() {
    let cluster = Process::up("--prefill 2 --decode 2").await;
    // The router hears of a worker's end at once, if it has its feed open.
    eventually("the feeds are open", async || per_worker(&cluster, "snapshots_total").await == [1; 4]).await;
    Process::signal(cluster.pid(), libc::SIGTERM);
    let log = cluster.whole_log().await;
    assert!(log.matches("is up").count() == 4 && !log.contains("WARN"), "{log}");
    assert_eq!(
        log.matches("now draining").count(),
        4,
        "workers that are killed lose their pending writes to L3: {log}"
    );
}
