//! Where requests go, and what they leave behind.

use baton_request::{Event, Failure, Finish, Scored, Started};
use baton_server::Role::{Decode, Prefill};
use baton_server::{Placement, Service};
use futures_util::StreamExt;
use tokio::net::TcpListener;

use crate::rig::*;

#[tokio::test]
async fn prefill_is_loaded_until_started_and_decode_until_the_stream_is_dropped() {
    let (prefill, decode) = (FakeWorker::start(Prefill).await, FakeWorker::start(Decode).await);
    let router = ready(config(&[&prefill], &[&decode])).await;
    let mut generation = router.generate(request(0, 9), Placement::default()).await.unwrap();
    assert_eq!(decode.state().seen[0].prefill, prefill.state().status.control);
    assert_eq!(loads(&router).await, [1, 1]);
    generation.events.next().await;
    assert_eq!(loads(&router).await, [0, 1]);
    assert!(matches!(router.flush_cache().await, Err(Failure::Invalid { .. })));

    let unread = router.generate(request(0, 9), Placement::default()).await.unwrap();
    drop((generation, unread));
    assert_eq!(loads(&router).await, [0, 0]);
    until(async || decode.open_streams() == 0).await;
    router.flush_cache().await.unwrap();
}

#[tokio::test]
async fn later_samples_go_beside_the_first_with_no_prefill_worker() {
    let (prefill, a, b) =
        (FakeWorker::start(Prefill).await, FakeWorker::start(Decode).await, FakeWorker::start(Decode).await);
    let router = ready(config(&[&prefill], &[&a, &b])).await;
    let first = started(&router, request(0, 9)).await;
    let mut open = Vec::new();
    for _ in 0..7 {
        open.push(
            router.generate(request(0, 9), Placement { beside: Some(first.worker), prefill: None }).await.unwrap(),
        );
    }
    assert!(open.iter().all(|sample| sample.worker == first.worker));
    let seen = [&a, &b].map(|worker| worker.state().seen.clone()).concat();
    assert_eq!((seen.len(), seen.iter().filter(|placement| placement.prefill.is_some()).count()), (8, 1));
}

#[tokio::test]
async fn only_workers_of_one_format_are_paired_and_a_mismatch_names_both_values() {
    let (prefill, same, other) =
        (FakeWorker::start(Prefill).await, FakeWorker::start(Decode).await, FakeWorker::start(Decode).await);
    other.set_format("weights", "w2");
    let router = ready(config(&[&prefill], &[&same, &other])).await;
    let mut open = Vec::new();
    for topic in 0..8 {
        open.push(started(&router, request(topic, 9)).await);
    }
    for (worker, paired) in [(&same, true), (&other, false)] {
        let seen = worker.state().seen.clone();
        assert!(!seen.is_empty() && seen.iter().all(|placement| placement.prefill.is_some() == paired));
    }
    let workers = router.status().await.workers;
    assert_eq!((&workers[0].mismatch, &workers[1].mismatch), (&None, &None));
    assert!(workers[2].mismatch.as_ref().unwrap().ends_with("differ in weights (w1 against w2)"));
}

#[tokio::test]
async fn a_worker_that_refuses_or_fails_before_any_event_passes_the_request_on() {
    let (bad, good) = (FakeWorker::start(Decode).await, FakeWorker::start(Decode).await);
    let router = ready(config(&[], &[&bad, &good])).await;
    let beside_bad = Placement { beside: Some(baton_server::WorkerId(0)), prefill: None };
    let full = Failure::Overloaded("full".into());
    for behaviour in [Behaviour::Refuses(full.clone()), Behaviour::Sends(vec![Event::Failed(full.clone())])] {
        bad.state().behaviour = behaviour;
        let mut generation = router.generate(request(0, 9), beside_bad).await.unwrap();
        assert!(matches!(generation.events.next().await, Some(Event::Started(_))));
        assert_eq!(loads(&router).await, [0, 1]);
    }
    assert_eq!((bad.state().seen.len(), good.state().seen.len()), (2, 2));

    bad.state().behaviour = Behaviour::Refuses(Failure::invalid("prompt", "too long"));
    assert!(matches!(router.generate(request(0, 9), beside_bad).await, Err(Failure::Invalid { .. })));
    assert_eq!(good.state().seen.len(), 2);

    [&bad, &good].iter().for_each(|worker| worker.state().behaviour = Behaviour::Refuses(full.clone()));
    assert_eq!(router.generate(request(0, 9), Placement::default()).await.err(), Some(full));
}

#[tokio::test]
async fn a_router_serves_text_through_its_workers_and_does_not_serve_the_link() {
    let decode = FakeWorker::start(Decode).await;
    let started = Started { fallback: Some("prefill left".into()), ..Default::default() };
    let token = Scored { id: 19, logprob: None, top: Vec::new(), asked: Vec::new() };
    decode.state().behaviour =
        Behaviour::Sends(vec![Event::Started(Box::new(started)), Event::Token(token), Event::Finished(Finish::Length)]);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = url(listener.local_addr().unwrap());
    serve(listener, std::sync::Arc::new(ready(config(&[], &[&decode])).await));

    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let reply = client.post(address.join("generate").unwrap()).body(r#"{"text": "x"}"#).send().await.unwrap();
    let reply = reply.text().await.unwrap();
    assert!(reply.contains(r#""text":"1""#) && reply.contains(r#""handoff_fallback":"prefill left""#), "{reply}");

    let nested = baton_router::Router::new(baton_router::RouterConfig { decode: vec![address], ..config(&[], &[]) });
    let error = nested.unwrap().status().await.workers[0].error.clone().unwrap();
    assert!(error.contains("does not answer like a Baton worker"), "{error}");
}
