//! Coalesces events that have already arrived, so that a router that has fallen behind can catch up.
//!
//! The HTTP client hands over one chunk for each turn of its task, however many are in the socket. The frontend would then
//! write to its client once for each token, and a write is most of what a token costs.

use std::future::poll_fn;
use std::task::Poll;

use baton_request::Event;
use baton_server::Events;
use futures_util::{FutureExt, StreamExt, stream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

/// The most events in a batch. It bounds what is read ahead for a client that does not read.
const MAX_EVENTS: usize = 64;

/// The same events, but those that have all arrived are ready together. It never waits for one that has not.
pub(crate) fn coalesce(mut events: Events) -> Events {
    let (sender, mut batches) = mpsc::channel(1);
    let reader = JoinSet::from_iter([async move {
        while let Some(first) = events.next().await {
            let mut batch = vec![first];
            while batch.len() < MAX_EVENTS
                && let Some(event) = arrived(&mut events).await
            {
                batch.push(event);
            }
            let _ = sender.send(batch).await;
        }
    }]);
    let batches = stream::poll_fn(move |context| {
        // Dropping the stream ends the task, and so closes the link.
        let _ = &reader;
        batches.poll_recv(context)
    });
    batches.flat_map(stream::iter).boxed()
}

async fn arrived(events: &mut Events) -> Option<Event> {
    if let Some(event) = events.next().now_or_never() {
        return event;
    }
    let_others_run().await;
    events.next().now_or_never().flatten()
}

/// Goes to the back of the run queue. Tokio's `yield_now` would make a system call too.
async fn let_others_run() {
    let mut has_waited = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

#[cfg(test)]
mod tests {
    use baton_request::Scored;

    use super::*;

    #[tokio::test]
    async fn events_that_another_task_hands_over_one_by_one_are_ready_together_and_dropping_ends_it() {
        let (sender, mut receiver) = mpsc::channel(1);
        let token = |id| Event::Token(Scored { id, logprob: None, top: Vec::new(), asked: Vec::new() });
        let source = tokio::spawn(async move {
            for id in 0..10 {
                sender.send(token(id)).await.unwrap();
            }
            sender.closed().await;
        });
        let mut events = coalesce(stream::poll_fn(move |context| receiver.poll_recv(context)).boxed());
        assert_eq!(events.next().await, Some(token(0)));
        assert!((1..10).all(|id| events.next().now_or_never() == Some(Some(token(id)))));
        drop(events);
        source.await.unwrap();
    }
}
