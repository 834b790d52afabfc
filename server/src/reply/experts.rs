//! Gets the routed experts of an answer that its worker did not end: a stop string did, or an abort, or a router.
//!
//! The answer's tokens are sent again as a prompt. Its whole pages are cached, with their experts, so little is computed.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use baton_request::{AdmissionClass, Event, Finish, Request, Stop};
use futures_util::{StreamExt, stream};

use crate::choice::{Choice, FinishReason};
use crate::service::{Events, Service, WorkerId, beside};

/// How long an aborted answer waits for its experts. Its worker may be paused.
const ABORTED_WAIT: Duration = Duration::from_secs(2);

/// If `choice` has ended without the experts that it wants, gives events that bring them and then end.
pub(super) fn fetch(service: &Arc<dyn Service>, choice: &Choice, worker: WorkerId) -> Option<Events> {
    let (asked, finish_reason) = (&choice.prompt.request, choice.finish_reason.as_ref()?);
    if !asked.wants_experts || choice.routed_experts().is_some() {
        return None;
    }
    let tokens = asked.prompt.iter().copied().chain(choice.tokens.iter().map(|token| token.id));
    let request = Request {
        id: asked.id.clone(),
        prompt: tokens.take(choice.routed_tokens().max(1)).collect(),
        client: asked.client,
        namespace: asked.namespace.clone(),
        cache_share: asked.cache_share,
        priority: asked.priority,
        stop: Stop { max_tokens: Some(0), ..Stop::default() },
        wants_experts: true,
        admission: AdmissionClass::Sibling,
        lineage: Some(choice.lineage()?),
        ..Request::default()
    };
    let is_aborted = matches!(finish_reason, FinishReason::Abort);
    let timeout = tokio::time::sleep(if is_aborted { ABORTED_WAIT } else { Duration::MAX });
    let is_sound = move |event: &Event| match event {
        // Other weights would route the tokens otherwise.
        Event::Started(started) => !started.follows_update,
        Event::Failed(_) => !is_aborted,
        _ => true,
    };
    let events =
        beside(Arc::clone(service), request, worker).take_until(timeout).take_while(move |it| ready(is_sound(it)));
    let events = events.filter(|event| ready(matches!(event, Event::Experts(_)) || event.is_last()));
    Some(events.chain(stream::iter([Event::Finished(Finish::Length)])).boxed())
}
