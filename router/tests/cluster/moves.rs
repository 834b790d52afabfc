//! Streams that lose their worker, and requests that may be the cause.

use std::sync::Arc;
use std::time::Duration;

use baton_request::{AdmissionClass, Event, Failure, Finish, Request, Scored, Started};
use baton_router::RouterConfig;
use baton_server::Role::{Decode, Prefill};
use baton_server::{Operation, Placement, Service, WorkerId};
use futures_util::StreamExt;

use crate::rig::*;

const ON_FIRST: Placement = Placement { beside: Some(WorkerId(0)), prefill: None };

fn begins() -> Event {
    Event::Started(Box::new(Started { token_limit: 4, ..Started::default() }))
}

fn token(id: u32) -> Event {
    Event::Token(Scored { id, logprob: None, top: Vec::new(), asked: Vec::new() })
}

fn dies() -> Event {
    Event::Failed(Failure::Unavailable("it hung up".into()))
}

async fn pair(first: Vec<Event>, second: Vec<Event>) -> [Arc<FakeWorker>; 2] {
    let workers = [FakeWorker::start(Decode).await, FakeWorker::start(Decode).await];
    workers
        .iter()
        .zip([first, second])
        .for_each(|(worker, events)| worker.state().behaviour = Behaviour::Sends(events));
    workers
}

/// The events after the answer's only `Started`.
async fn answer(router: &impl Service, request: Request) -> Vec<Event> {
    let mut events: Vec<Event> = router.generate(request, ON_FIRST).await.unwrap().events.collect().await;
    assert!(matches!(events.remove(0), Event::Started(_)));
    events
}

#[tokio::test]
async fn a_stream_goes_on_from_its_last_token_on_another_worker() {
    let end = Event::Finished(Finish::Length);
    let [a, b] = pair(vec![begins(), token(7), token(8), dies()], vec![begins(), token(9), end.clone()]).await;
    let router = ready(config(&[], &[&a, &b])).await;
    assert_eq!(answer(&router, request(0, 9)).await, [token(7), token(8), token(9), end]);
    let resumed = b.state().requests.remove(0);
    assert_eq!((resumed.output(), resumed.prompt.len(), resumed.admission), (&[7, 8][..], 9, AdmissionClass::Failover));
    assert_eq!(loads(&router).await, [0, 0]);
}

#[tokio::test]
async fn an_answer_that_lacks_only_its_end_needs_no_worker() {
    for (ids, finish) in [(&[1, 2, 3, 4][..], Finish::Length), (&[1, 5], Finish::Stop(5))] {
        let tokens: Vec<Event> = ids.iter().copied().map(token).collect();
        let [a, b] = pair([vec![begins()], tokens.clone(), vec![dies()]].concat(), Vec::new()).await;
        let (router, mut request) = (ready(config(&[], &[&a, &b])).await, request(0, 9));
        request.stop.ids = vec![5];
        assert_eq!(answer(&router, request).await, [tokens, vec![Event::Finished(finish)]].concat());
        assert!(b.state().seen.is_empty());
    }
}

#[tokio::test]
async fn a_stream_waits_a_bounded_time_for_its_own_weights_and_takes_no_others() {
    let [a, b] = pair(vec![begins(), token(7)], vec![begins(), token(8)]).await;
    b.set_format("weights", "w2");
    let router = ready(RouterConfig { worker_wait: Duration::from_millis(300), ..config(&[], &[&a, &b]) }).await;
    let mut events = router.generate(request(0, 9), ON_FIRST).await.unwrap().events.skip(1);
    assert_eq!(events.next().await, Some(token(7)));
    a.state().status.healthy = false;
    assert!(matches!(events.next().await, Some(Event::Failed(Failure::Unavailable(why))) if why.contains("was lost")));
    assert!(b.state().seen.is_empty());
}

#[tokio::test]
async fn a_request_that_keeps_killing_workers_is_failed_whether_or_not_it_gets_further() {
    let endless = Event::Started(Box::new(Started { token_limit: 1000, ..Started::default() }));
    for (events, deaths) in [(vec![dies()], 4), (vec![endless, token(7), dies()], 12)] {
        let [a, b] = pair(events.clone(), events).await;
        let router = ready(config(&[], &[&a, &b])).await;
        let events: Vec<Event> = router.generate(request(0, 9), ON_FIRST).await.unwrap().events.collect().await;
        let Some(Event::Failed(failure)) = events.last() else { panic!("{events:?}") };
        assert!(failure.to_string().contains(&format!("{deaths} workers failed while they had it")), "{failure}");
        assert_eq!(a.state().seen.len() + b.state().seen.len(), deaths);
    }
}

#[tokio::test]
async fn suspects_are_tried_one_at_a_time_and_with_no_prefill_worker() {
    let (prefill, decode) = (FakeWorker::start(Prefill).await, FakeWorker::start(Decode).await);
    // Each request is lost twice, and is then left waiting.
    decode.state().behaviour = Behaviour::DiesTimes(2);
    let router = ready(config(&[&prefill], &[&decode])).await;
    let mut readers = Vec::new();
    for topic in 0..3 {
        let mut events = router.generate(request(topic, 9), Placement::default()).await.unwrap().events;
        readers.push(tokio::spawn(async move { events.next().await }));
        until(async || decode.state().seen.len() == 2 * topic as usize + 3).await;
    }
    for (reader, offers) in readers.into_iter().zip(7..) {
        until(async || decode.state().seen.len() == offers && loads(&router).await == [0, 1]).await;
        reader.abort();
    }
    assert_eq!(decode.state().seen.iter().filter(|placement| placement.prefill.is_none()).count(), 3);
}

#[tokio::test]
async fn a_stream_stays_on_a_draining_worker_until_another_takes_it() {
    let [a, b] = pair(vec![begins(), token(7)], Vec::new()).await;
    b.state().behaviour = Behaviour::Refuses(Failure::Overloaded("full".into()));
    let router = ready(config(&[], &[&a, &b])).await;
    let events = router.generate(request(0, 9), ON_FIRST).await.unwrap().events;
    let reader = tokio::spawn(events.skip(1).take(2).collect::<Vec<_>>());
    a.state().status.draining = true;
    until(async || !b.state().seen.is_empty()).await;
    assert_eq!(a.open_streams(), 1);
    b.state().behaviour = Behaviour::Sends(vec![begins(), token(8)]);
    assert_eq!(reader.await.unwrap(), [token(7), token(8)]);
    assert_eq!(a.state().seen.len(), 1);
}

#[tokio::test]
async fn a_prompt_whose_prefill_worker_goes_down_is_given_to_another() {
    let (prefills, decode) =
        ([FakeWorker::start(Prefill).await, FakeWorker::start(Prefill).await], FakeWorker::start(Decode).await);
    decode.state().behaviour = Behaviour::Sends(Vec::new());
    let router = ready(config(&[&prefills[0], &prefills[1]], &[&decode])).await;
    let mut generation = router.generate(request(0, 9), Placement::default()).await.unwrap();
    decode.state().behaviour = Behaviour::Sends(vec![begins()]);
    prefills[0].state().status.healthy = false;
    assert!(matches!(generation.events.next().await, Some(Event::Started(_))));
    let named: Vec<_> = decode.state().seen.iter().map(|placement| placement.prefill).collect();
    assert_eq!(named, prefills.map(|worker| worker.state().status.control));
}

#[tokio::test]
async fn a_request_goes_to_a_pool_that_can_hold_it() {
    let [small, large] = pair(vec![begins()], vec![begins()]).await;
    (small.state().status.pages.total, large.state().status.pages.total) = (2, 3);
    let router = ready(config(&[], &[&small, &large])).await;
    for topic in 0..4 {
        assert_eq!(started(&router, request(topic, 9)).await.worker, WorkerId(1));
    }
}

#[tokio::test]
async fn the_last_decode_worker_is_not_switched_and_an_unknown_one_is_not_dialled() {
    let decode = FakeWorker::start(Decode).await;
    let router = ready(config(&[], &[&decode])).await;
    for (operation, worker, cause) in [
        (Operation::Switch(Prefill), Some(decode.url.as_str()), "no decode worker"),
        (Operation::Drain, Some("http://127.0.0.1:9"), "no worker at that URL"),
    ] {
        assert!(router.operate(operation, worker).await.unwrap_err().to_string().contains(cause));
    }
}

#[tokio::test]
async fn a_stream_does_not_leave_a_draining_worker_for_a_queue_or_a_smaller_pool() {
    let [a, queued] = pair(vec![begins(), token(7)], Vec::new()).await;
    let [small, full] = pair(Vec::new(), Vec::new()).await;
    (queued.state().status.waiting, small.state().status.pages.total) = (1, 2);
    full.state().behaviour = Behaviour::Refuses(Failure::Overloaded("full".into()));
    let router = ready(config(&[], &[&a, &queued, &small, &full])).await;
    let _reader = tokio::spawn(router.generate(request(0, 8), ON_FIRST).await.unwrap().events.count());
    a.state().status.draining = true;
    until(async || full.state().seen.len() == 2).await;
    assert_eq!(loads(&router).await[0], 1);
    assert_eq!(full.state().requests[0].admission, AdmissionClass::Migration);
    assert!(queued.state().seen.is_empty() && small.state().seen.is_empty());
}
