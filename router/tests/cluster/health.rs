//! Workers that are missing, wrong, frozen or replaced.

use std::time::Duration;

use baton_request::{Event, Failure};
use baton_router::{Router, RouterConfig};
use baton_server::Role::{Decode, Prefill};
use baton_server::{ModelChange, Placement, Service, WorkerId};
use futures_util::StreamExt;
use tokio::net::TcpSocket;

use crate::rig::*;

#[tokio::test]
async fn a_router_is_unhealthy_until_a_worker_listens_and_then_joins_it_unaided() {
    // Bound but not listening, so connections are refused and nobody else can take the port.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let router =
        Router::new(RouterConfig { decode: vec![url(socket.local_addr().unwrap())], ..config(&[], &[]) }).unwrap();
    let worker = router.status().await.workers.remove(0);
    assert!(!worker.healthy && worker.error.unwrap().contains("cannot be reached"));
    assert!(router.card().is_none() && router.health().await.is_err());
    assert!(matches!(router.generate(request(0, 9), Placement::default()).await, Err(Failure::Unavailable(_))));

    serve(socket.listen(16).unwrap(), FakeWorker::start(Decode).await);
    until(async || router.health().await.is_ok()).await;
    started(&router, request(0, 9)).await;
}

#[tokio::test]
async fn a_change_that_no_worker_lived_to_commit_is_not_reported_as_made() {
    let router = ready(config(&[], &[&*FakeWorker::start(Decode).await])).await;
    let outcome = router.change(ModelChange::Continue).await;
    assert!(matches!(&outcome, Err(Failure::Unavailable(why)) if why.contains("every worker was lost")), "{outcome:?}");
}

#[tokio::test]
async fn a_restarted_prefill_worker_is_used_at_its_new_address() {
    let (prefill, decode) = (FakeWorker::start(Prefill).await, FakeWorker::start(Decode).await);
    let router = ready(config(&[&prefill], &[&decode])).await;
    let moved = Some("127.0.0.1:9".parse().unwrap());
    for (healthy, expected) in [(false, None), (true, moved)] {
        prefill.state().status.healthy = healthy;
        prefill.state().status.control = moved;
        until(async || {
            started(&router, request(0, 9)).await;
            decode.state().seen.last().unwrap().prefill == expected
        })
        .await;
    }
}

#[tokio::test]
async fn a_frozen_worker_is_given_up_and_its_request_moves() {
    let (frozen, good) = (FakeWorker::start(Decode).await, FakeWorker::start(Decode).await);
    let router = ready(RouterConfig { deadline: Duration::from_secs(3), ..config(&[], &[&frozen, &good]) }).await;
    frozen.state().behaviour = Behaviour::Freezes;
    let generation = router.generate(request(0, 9), Placement { beside: Some(WorkerId(0)), prefill: None }).await;
    assert!(matches!(generation.unwrap().events.next().await, Some(Event::Started(_))));
    assert_eq!((frozen.state().seen.len(), good.state().seen.len()), (1, 1));
}

#[tokio::test]
async fn swapped_roles_and_a_wrong_secret_are_explained() {
    let (prefill, decode) = (FakeWorker::start(Prefill).await, FakeWorker::start(Decode).await);
    let workers = Router::new(config(&[&decode], &[&prefill])).unwrap().status().await.workers;
    assert_eq!(workers[0].error.as_deref(), Some("it was given as --prefill, but it is a decode worker"));
    assert_eq!(workers[1].error.as_deref(), Some("it was given as --decode, but it is a prefill worker"));

    let router = Router::new(RouterConfig { link_token: "wrong".into(), ..config(&[], &[&decode]) }).unwrap();
    assert!(!router.status().await.workers[0].healthy);
    assert!(router.health().await.unwrap_err().to_string().contains("refused the cluster secret"));
}

#[tokio::test]
async fn another_tokenizer_is_refused_until_no_worker_has_the_old_one() {
    let (old, new) = (FakeWorker::start(Decode).await, FakeWorker::start(Decode).await);
    let router = ready(config(&[], &[&old, &new])).await;
    let card = router.card().unwrap();
    new.set_format("tokenizer", "t2");
    until(async || !router.status().await.workers[1].healthy).await;
    let error = router.status().await.workers.remove(1).error.unwrap();
    assert!(error.contains("t1") && error.contains("t2"), "{error}");
    for topic in 0..20 {
        assert_eq!(started(&router, request(topic, 9)).await.worker, WorkerId(0));
    }
    assert!(std::sync::Arc::ptr_eq(&card, &router.card().unwrap()));

    old.state().status.healthy = false;
    until(async || router.card().unwrap().name == "t2").await;
    assert_eq!(started(&router, request(0, 9)).await.worker, WorkerId(1));
}

#[test]
fn a_config_that_cannot_work_is_refused() {
    for (urls, cause) in [
        (&[][..], "at least one --decode"),
        (&["localhost:1"], "http://HOST:PORT"),
        (&["http://me:secret@127.0.0.1:1"], "http://me@127.0.0.1:1/: a worker's URL"),
        (&["http://127.0.0.1:1", "http://127.0.0.1:1/"], "twice"),
    ] {
        let decode = urls.iter().map(|url| url.parse().unwrap()).collect();
        let error = Router::new(RouterConfig { decode, ..Default::default() }).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
