//! Runs every sample of every prompt of one HTTP request.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use baton_budget::{Hold, MemoryPool, Share};
use baton_request::{AdmissionClass, Event, Failure, Lineage, Request, Scored, Started};
use futures_util::stream::{self, AbortHandle, AbortRegistration, Abortable, FuturesUnordered, StreamFuture};
use futures_util::{FutureExt, Stream, StreamExt};
use tokio::sync::OwnedSemaphorePermit;

use crate::choice::{Choice, FinishReason, Prompt};
use crate::frontend::Frontend;
use crate::journal::{Arrival, JournalEntry};
use crate::meter::Meter;
use crate::model::Model;
use crate::{Events, Placement, Service, WorkerId, system_fingerprint, telemetry};

/// All the choices of one HTTP request. Dropping it aborts every sample.
pub(crate) struct Reply {
    pub model: Arc<Model>,
    /// The choices, ordered by prompt and then by sample.
    pub choices: Vec<Choice>,
    service: Arc<dyn Service>,
    streams: FuturesUnordered<StreamFuture<ChoiceStream>>,
    /// Each prompt's entry in the journal.
    entries: Vec<JournalEntry>,
    arrived: Instant,
    failure: Option<Failure>,
    /// The lineage of the first prompt's worker. The other prompts are pinned to it, so that a reply has one
    /// fingerprint.
    lineage: Option<Lineage>,
    /// The `system_fingerprint`, once a prompt has been processed.
    fingerprint: Option<Arc<str>>,
    /// The memory of prompt logprobs and top logprobs, which can far outweigh the tokens.
    logprobs: Hold,
    meter: Option<Meter>,
    _permits: OwnedSemaphorePermit,
}

/// The events of one choice.
struct ChoiceStream {
    choice: usize,
    events: Abortable<Events>,
    /// Set on a prompt's first sample until its siblings are submitted: its worker, and each sibling's abort
    /// registration.
    siblings: Option<(WorkerId, Vec<AbortRegistration>)>,
    last_token: Option<Instant>,
}

impl Stream for ChoiceStream {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Event>> {
        self.events.poll_next_unpin(context)
    }
}

impl Reply {
    /// Submits each prompt's first sample, in order. `prefills` has, by prompt, any prefill worker that it named.
    pub async fn start(
        frontend: &Frontend,
        model: Arc<Model>,
        arrival: &Arrival,
        share: &Share,
        meter: Option<Meter>,
        prompts: Vec<Prompt>,
        prefills: &[Option<SocketAddr>],
    ) -> Result<Self, Failure> {
        let samples = prompts.iter().map(|prompt| prompt.samples).sum();
        let mut reply = Self {
            _permits: frontend.acquire_permits(samples)?,
            meter,
            model,
            choices: Vec::new(),
            service: Arc::clone(&frontend.service),
            streams: FuturesUnordered::new(),
            entries: Vec::new(),
            arrived: arrival.at,
            failure: None,
            logprobs: share.hold(MemoryPool::Replies),
            lineage: None,
            fingerprint: None,
        };
        for (index, mut prompt) in prompts.into_iter().enumerate() {
            prompt.request.client = share.client();
            prompt.request.cache_share = reply.meter.as_ref().and_then(Meter::cache_share);
            let (handles, aborts) = (0..prompt.samples).map(|_| AbortHandle::new_pair()).unzip();
            reply.entries.push(frontend.journal.open(arrival, &prompt, handles));
            let admission =
                if index == 0 { AdmissionClass::First { others: samples - 1 } } else { AdmissionClass::Sibling };
            let submitted = reply.submit(prompt, admission, prefills.get(index).copied().flatten(), aborts).await;
            submitted.inspect_err(|failure| reply.failure = Some(failure.clone()))?;
        }
        Ok(reply)
    }

    /// Adds the choices of the prompt whose entry was opened last, and sends the first.
    async fn submit(
        &mut self,
        mut prompt: Prompt,
        admission: AdmissionClass,
        prefill: Option<SocketAddr>,
        mut aborts: Vec<AbortRegistration>,
    ) -> Result<(), Failure> {
        // Later samples find the prompt in the first one's cache, so they need no hint.
        let hint = prompt.request.hint.take();
        prompt.request.admission = AdmissionClass::Sibling;
        let request = Request { hint, admission, lineage: self.lineage, ..prompt.request.clone() };
        let (prompt, index, choice) = (Arc::new(prompt), self.entries.len() - 1, self.choices.len());
        for sample in 0..prompt.samples {
            let vocabulary = &self.model.vocabulary;
            self.choices.push(Choice::new(self.choices.len(), index, sample, Arc::clone(&prompt), vocabulary));
        }
        let first = self.service.generate(request, Placement { beside: None, prefill }).await?;
        self.lineage = self.lineage.or_else(|| self.service.lineage(first.worker));
        self.entries[index].sent(first.route_history);
        let events = Abortable::new(first.events, aborts.remove(0));
        self.streams.push(
            ChoiceStream { choice, events, siblings: Some((first.worker, aborts)), last_token: None }.into_future(),
        );
        Ok(())
    }

    /// Applies one event and returns the choice that it was for, or none when all have ended. Safe to cancel.
    pub async fn advance(&mut self) -> Result<Option<usize>, Failure> {
        let Some((event, mut source)) = self.streams.next().await else { return Ok(None) };
        let (index, choice) = (source.choice, &mut self.choices[source.choice]);
        let cut_off =
            || Event::Failed(Failure::Unavailable("the worker stopped before the answer was complete".into()));
        let bytes = match &event {
            Some(Event::Started(started)) => started.prompt_scores.iter().map(Scored::bytes).sum(),
            Some(Event::Token(token)) => size_of_val(&*token.top),
            _ => 0,
        };
        let event = self.logprobs.grow(bytes).map_or_else(|failure| Some(Event::Failed(failure)), |()| event);
        match event.or_else(|| (!source.events.is_aborted()).then(cut_off)) {
            Some(Event::Started(started)) if source.siblings.is_some() => {
                let (tokens, cached) = (choice.prompt.request.prompt.len(), started.cached.total());
                telemetry::count_started(tokens, &started, self.arrived.elapsed());
                self.meter.iter_mut().for_each(|meter| meter.count_prompt(tokens as u64, cached.into()));
                let fingerprint: Arc<str> = system_fingerprint(&self.model.card, started.lineage).into();
                if *self.fingerprint.get_or_insert_with(|| Arc::clone(&fingerprint)) != fingerprint {
                    let why = "a worker was lost, and the prompts reached workers with different weights or numerics";
                    return Err(self.failure.insert(Failure::Unavailable(why.into())).clone());
                }
                self.entries[choice.prompt_index].started(&started, fingerprint);
                self.submit_siblings(&mut source, *started);
            }
            Some(Event::Started(_)) => {}
            Some(Event::Token(token)) => {
                let now = Instant::now();
                telemetry::count_token(source.last_token.replace(now).map(|last| now - last));
                self.meter.iter_mut().for_each(Meter::count_token);
                choice.push(token, &self.model.vocabulary);
            }
            Some(Event::Speculated(tokens)) => choice.speculated += tokens as usize,
            Some(Event::Finished(finish)) => choice.finish(finish.into()),
            Some(Event::Failed(failure)) => return Err(self.failure.insert(failure).clone()),
            None => {
                choice.finish(FinishReason::Abort);
                // The siblings have been aborted too, so they end without being submitted.
                self.submit_siblings(&mut source, Started::default());
            }
        }
        if self.choices[index].finish_reason.is_none() {
            self.streams.push(source.into_future());
        }
        Ok(Some(index))
    }

    /// Frees the top logprobs of a choice's tokens from `first` on, which have been sent.
    pub fn free_top_logprobs(&mut self, choice: usize, first: usize) {
        for token in &mut self.choices[choice].tokens[first..] {
            self.logprobs.shrink(size_of_val(&*std::mem::take(&mut token.top)));
        }
    }

    /// Sends a prompt's other samples to the worker that has just cached it, unless that has been done.
    fn submit_siblings(&mut self, first: &mut ChoiceStream, started: Started) {
        let Some((worker, aborts)) = first.siblings.take() else { return };
        let (prompt, started) = (Arc::clone(&self.choices[first.choice].prompt), Arc::new(started));
        for choice in &mut self.choices[first.choice..][..prompt.samples as usize] {
            choice.started = Arc::clone(&started);
            choice.fingerprint = self.fingerprint.clone();
        }
        for (sample, abort) in (1..).zip(aborts) {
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
            let (choice, events) =
                (first.choice + sample as usize, Abortable::new(submit.flatten_stream().boxed(), abort));
            self.streams.push(ChoiceStream { choice, events, siblings: None, last_token: None }.into_future());
        }
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.meter.iter_mut().filter(|_| self.failure.is_none()).for_each(Meter::count_abandoned);
        let prompts = self.choices.chunk_by(|a, b| a.prompt_index == b.prompt_index);
        self.entries.drain(..).zip(prompts).for_each(|(entry, samples)| entry.close(samples, self.failure.as_ref()));
    }
}
