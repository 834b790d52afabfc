//! Runs every sample of every prompt of one HTTP request.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use baton_request::{Event, Failure, Request, Started, Ticket};
use futures_util::stream::{self, FuturesUnordered, StreamFuture};
use futures_util::{FutureExt, Stream, StreamExt};
use tokio::sync::OwnedSemaphorePermit;

use crate::choice::{Choice, Prompt};
use crate::model::Model;
use crate::{Events, Placement, Service, WorkerId};

/// Dropping it aborts every sample.
pub(crate) struct Reply {
    pub model: Arc<Model>,
    /// By prompt, then by sample.
    pub choices: Vec<Choice>,
    service: Arc<dyn Service>,
    feeds: FuturesUnordered<StreamFuture<Feed>>,
    _places: OwnedSemaphorePermit,
}

/// The events of one choice.
struct Feed {
    choice: usize,
    events: Events,
    /// Set on a prompt's first sample until the others have been sent after it.
    leads_to: Option<WorkerId>,
}

impl Stream for Feed {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Event>> {
        self.events.poll_next_unpin(context)
    }
}

impl Reply {
    /// Submits each prompt's first sample, in order. `prefills` has, by prompt, any prefill worker that it named, and
    /// `places` has one for each choice.
    pub async fn start(
        service: Arc<dyn Service>,
        model: Arc<Model>,
        prompts: Vec<Prompt>,
        prefills: &[Option<SocketAddr>],
        places: OwnedSemaphorePermit,
    ) -> Result<Self, Failure> {
        let (mut choices, feeds) = (Vec::new(), FuturesUnordered::new());
        for (prompt_index, mut prompt) in prompts.into_iter().enumerate() {
            // Later samples find the prompt in the first one's cache, so they need no hint.
            let hint = prompt.request.hint.take();
            prompt.request.ticket = Ticket::Sibling;
            let mut request = Request { hint, ..prompt.request.clone() };
            if prompt_index == 0 {
                request.ticket = Ticket::First { others: places.num_permits() as u32 - 1 };
            }
            let prompt = Arc::new(prompt);
            let placement = Placement { beside: None, prefill: prefills.get(prompt_index).copied().flatten() };
            let first = service.generate(request, placement).await?;
            feeds
                .push(Feed { choice: choices.len(), events: first.events, leads_to: Some(first.worker) }.into_future());
            for _ in 0..prompt.samples {
                choices.push(Choice::new(choices.len(), prompt_index, Arc::clone(&prompt), &model.vocabulary));
            }
        }
        Ok(Self { model, choices, service, feeds, _places: places })
    }

    /// Applies one event and returns the choice that it was for, or none when all have ended. Safe to cancel.
    pub async fn advance(&mut self) -> Result<Option<usize>, Failure> {
        let Some((event, mut feed)) = self.feeds.next().await else { return Ok(None) };
        let index = feed.choice;
        match event.ok_or_else(|| Failure::Unavailable("the worker stopped before the answer was complete".into()))? {
            Event::Started(started) => {
                if let Some(worker) = feed.leads_to.take() {
                    self.follow(index, worker, Arc::new(started));
                }
            }
            Event::Token(token) => self.choices[index].push(token, &self.model.vocabulary),
            Event::Finished(finish) => self.choices[index].finish(finish),
            Event::Failed(failure) => return Err(failure),
        }
        if self.choices[index].ending.is_none() {
            self.feeds.push(feed.into_future());
        }
        Ok(Some(index))
    }

    /// Sends a prompt's other samples to the worker that has just cached it.
    fn follow(&mut self, first: usize, worker: WorkerId, started: Arc<Started>) {
        let prompt = Arc::clone(&self.choices[first].prompt);
        for choice in &mut self.choices[first..][..prompt.samples as usize] {
            choice.started = Arc::clone(&started);
        }
        for sample in 1..prompt.samples {
            let (service, mut request) = (Arc::clone(&self.service), prompt.request.clone());
            request.sampling.sample = sample;
            request.prompt_scoring = None;
            request.lineage = Some(started.lineage);
            let submit = async move {
                match service.generate(request, Placement { beside: Some(worker), prefill: None }).await {
                    Ok(generation) => generation.events,
                    Err(failure) => stream::iter([Event::Failed(failure)]).boxed(),
                }
            };
            let events = submit.flatten_stream().boxed();
            self.feeds.push(Feed { choice: first + sample as usize, events, leads_to: None }.into_future());
        }
    }
}
