//! The link between a router and a worker.

use baton_request::AdmissionClass::{Failover, First, Migration, Sibling};
use baton_request::{Event, Failure, PromptScoring, Request};
use baton_server::{LinkError, WorkerClient};
use futures_util::StreamExt;

use crate::rig::*;

fn link(rig: &Rig, token: &str) -> WorkerClient {
    WorkerClient::new(&rig.url.parse().unwrap(), token, TEST_TIMEOUT).unwrap()
}

#[tokio::test]
async fn requests_events_and_the_card_cross_unchanged() {
    let script: Vec<u32> = (0..3000).map(|at| at % 320).collect();
    let mut request = Request { prompt: script[..2000].to_vec(), logprobs: Some(3), ..Default::default() };
    request.prompt_scoring = Some(PromptScoring { from: 1, top: 20 });
    (request.sampling.temperature, request.sampling.seed) = (7.038531e-26, u64::MAX);
    let expected = answer(&request, &script);
    let rig = Rig::new(card(), move |request| Ok(answer(request, &script))).await;
    let (link, prefill) = (link(&rig, LINK_TOKEN), Some("127.0.0.1:9".parse().unwrap()));
    let handoff = prefill.map(|prefill| baton_server::Handoff { prefill, local_limit: None });
    let events: Vec<Event> = link.generate(&request, handoff).await.unwrap().events.collect().await;
    assert!(events == expected);
    assert_eq!((rig.last_request(), rig.seen()[0].1.prefill), (request, prefill));
    assert_eq!(link.card().await.unwrap(), card());
}

#[test]
fn admission_classes_keep_the_json_that_routers_of_other_versions_send() {
    let sent = |admission| serde_json::json!(Request { admission, ..Request::default() })["ticket"].to_string();
    assert_eq!(
        [First { others: 2 }, Sibling, Failover, Migration].map(sent),
        [r#"{"First":{"others":2}}"#, r#""Sibling""#, r#""Stranded""#, r#""Spare""#]
    );
}

#[tokio::test]
async fn a_control_address_on_every_interface_becomes_the_one_that_was_reached() {
    let rig = Rig::saying("").await;
    assert_eq!(link(&rig, LINK_TOKEN).status().await.unwrap().control, Some("127.0.0.1:9".parse().unwrap()));
}

#[tokio::test]
async fn a_refusal_keeps_its_kind() {
    let rig = Rig::new(card(), |_| Err(Failure::Overloaded("full".into()))).await;
    let outcome = link(&rig, LINK_TOKEN).generate(&Request::default(), None).await;
    assert!(matches!(outcome, Err(LinkError::Refused(Failure::Overloaded(why))) if why == "full"));
}

#[tokio::test]
async fn every_link_route_refuses_a_wrong_token_and_none() {
    let rig = Rig::saying("1").await;
    let link = link(&rig, "");
    let generated = link.generate(&Request::default(), None).await.err();
    for error in [generated, link.card().await.err(), link.status().await.err(), link.flush_cache().await.err()] {
        assert!(matches!(error, Some(LinkError::SecretRefused)), "{error:?}");
    }
    rig.refused("/internal/generate", "{}", 401).await;
    assert!(rig.seen().is_empty());
}
