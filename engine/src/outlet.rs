//! Carries an answer's events from the scheduler to its client.
//!
//! It never makes the scheduler wait, so a client that does not read holds up nothing and no page. What waits in it counts
//! against that client, and an answer that would take it past its share is cut off.

use std::sync::Arc;
use std::task::{Context, Poll};

use baton_budget::Hold;
use baton_request::{Event, Scored};
use tokio::sync::mpsc;

pub(crate) struct Outlet {
    events: mpsc::UnboundedSender<(Event, usize)>,
    memory: Arc<Hold>,
}

pub(crate) struct Unread {
    events: mpsc::UnboundedReceiver<(Event, usize)>,
    memory: Arc<Hold>,
}

pub(crate) fn new(memory: Hold) -> (Outlet, Unread) {
    let (memory, (sender, events)) = (Arc::new(memory), mpsc::unbounded_channel());
    (Outlet { events: sender, memory: Arc::clone(&memory) }, Unread { events, memory })
}

impl Outlet {
    /// False if the client is sent a failure in its place. The answer must then be aborted.
    pub fn send(&self, event: Event) -> bool {
        let bytes = match &event {
            Event::Started(started) => started.prompt_scores.iter().map(Scored::bytes).sum(),
            Event::Token(token) => token.bytes(),
            Event::Finished(_) | Event::Failed(_) => 0,
        };
        let refusal = self.memory.grow(bytes).err();
        let fits = refusal.is_none();
        let _ = self.events.send(refusal.map_or((event, bytes), |failure| (Event::Failed(failure), 0)));
        fits
    }
}

impl Unread {
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Event>> {
        let next = std::task::ready!(self.events.poll_recv(context));
        Poll::Ready(next.inspect(|&(_, bytes)| self.memory.shrink(bytes)).map(|(event, _)| event))
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use baton_budget::{Budget, Limits, Pool};
    use baton_request::{ClientId, Failure, Logprob};

    use super::*;

    #[test]
    fn an_answer_is_cut_off_only_if_it_is_not_read() {
        let budget = Budget::new(Limits { reply_bytes: 1 << 20, ..Limits::default() });
        let (outlet, mut unread) = new(budget.share(ClientId(1)).hold(Pool::Replies));
        let token = Event::Token(Scored { id: 1, logprob: None, top: vec![Logprob { id: 2, logprob: 0.0 }; 128] });
        let mut next = || match unread.poll_next(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(event) => event,
            Poll::Pending => None,
        };
        assert!((0..5000).all(|_| outlet.send(token.clone()) && next().as_ref() == Some(&token)));
        let sent = (0..5000).take_while(|_| outlet.send(token.clone())).count();
        let events: Vec<Event> = std::iter::from_fn(next).collect();
        assert!((500..1024).contains(&sent) && events.len() == sent + 1, "{sent}");
        assert!(matches!(events[sent], Event::Failed(Failure::Overloaded(_))));
    }
}
