//! The channel that carries a request's output events from the scheduler to its client.
//!
//! Sending never blocks, so a client that does not read holds up neither the scheduler nor any page. Unread events
//! count against that client's memory budget, and a request that would exceed the budget is cut off.

use std::sync::Arc;
use std::task::{Context, Poll};

use baton_budget::Hold;
use baton_request::Event;
use tokio::sync::mpsc;

pub(crate) struct OutputSender {
    events: mpsc::UnboundedSender<(Event, usize)>,
    memory: Arc<Hold>,
}

pub(crate) struct OutputReceiver {
    events: mpsc::UnboundedReceiver<(Event, usize)>,
    memory: Arc<Hold>,
}

pub(crate) fn channel(memory: Hold) -> (OutputSender, OutputReceiver) {
    let (memory, (sender, events)) = (Arc::new(memory), mpsc::unbounded_channel());
    (OutputSender { events: sender, memory: Arc::clone(&memory) }, OutputReceiver { events, memory })
}

impl OutputSender {
    /// Returns false if the client's budget is spent. The client then gets a failure in place of `event`, and the
    /// caller must abort the request.
    pub fn send(&self, event: Event) -> bool {
        let bytes = event.bytes();
        let refusal = self.memory.grow(bytes).err();
        let fits = refusal.is_none();
        let _ = self.events.send(refusal.map_or((event, bytes), |failure| (Event::Failed(failure), 0)));
        fits
    }
}

impl OutputReceiver {
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Event>> {
        let next = std::task::ready!(self.events.poll_recv(context));
        Poll::Ready(next.inspect(|&(_, bytes)| self.memory.shrink(bytes)).map(|(event, _)| event))
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use baton_budget::{Budget, Limits, MemoryPool};
    use baton_request::{ClientId, Failure, Logprob, Scored};

    use super::*;

    #[test]
    fn an_answer_is_cut_off_only_if_it_is_not_read() {
        let budget = Budget::new(Limits { reply_bytes: 1 << 20, ..Limits::default() });
        let (output, mut receiver) = channel(budget.share(ClientId(1)).hold(MemoryPool::Replies));
        let token = Event::Token(Scored {
            id: 1,
            logprob: None,
            top: vec![Logprob { id: 2, logprob: 0.0 }; 128],
            asked: Vec::new(),
        });
        let mut next = || match receiver.poll_next(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(event) => event,
            Poll::Pending => None,
        };
        assert!((0..5000).all(|_| output.send(token.clone()) && next().as_ref() == Some(&token)));
        let sent = (0..5000).take_while(|_| output.send(token.clone())).count();
        let events: Vec<Event> = std::iter::from_fn(next).collect();
        assert!((500..1024).contains(&sent) && events.len() == sent + 1, "{sent}");
        assert!(matches!(events[sent], Event::Failed(Failure::Overloaded(_))));
    }
}
