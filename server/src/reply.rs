//! Runs every sample of every prompt of one HTTP request.

mod experts;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use baton_budget::{Hold, MemoryPool, Share};
use baton_request::{AdmissionClass, Event, Failure, Finish, Lineage, Request, Scored, Started};
use futures_util::stream::{AbortHandle, AbortRegistration, Abortable, FuturesUnordered, StreamFuture};
use futures_util::{Stream, StreamExt};
use tokio::sync::OwnedSemaphorePermit;

use crate::choice::{Choice, FinishReason, Prompt};
use crate::frontend::Frontend;
use crate::journal::{Arrival, JournalEntry};
use crate::meter::Meter;
use crate::model::Model;
use crate::service::beside;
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
    /// By adapter, the lineage that the first prompt was admitted under. The other prompts are pinned to it, so that a
    /// reply has one fingerprint.
    pins: HashMap<String, Lineage>,
    /// By adapter, the lineage of the first prompt that was processed.
    lineages: HashMap<String, Lineage>,
    /// The memory of prompt logprobs, further logprobs and routed experts, which can far outweigh the tokens.
    logprobs: Hold,
    meter: Option<Meter>,
    _permits: OwnedSemaphorePermit,
}

/// The events of one choice.
struct ChoiceStream {
    choice: usize,
    events: Abortable<Events>,
    worker: WorkerId,
    /// Set on a prompt's first sample until its siblings are submitted: each sibling's abort registration.
    siblings: Option<Vec<AbortRegistration>>,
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
            pins: HashMap::new(),
            lineages: HashMap::new(),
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
        let adapter = prompt.request.namespace.adapter.clone();
        let request = Request { hint, admission, lineage: self.pins.get(&adapter).copied(), ..prompt.request.clone() };
        let (prompt, index, choice) = (Arc::new(prompt), self.entries.len() - 1, self.choices.len());
        for sample in 0..prompt.samples {
            let vocabulary = &self.model.vocabulary;
            self.choices.push(Choice::new(self.choices.len(), index, sample, Arc::clone(&prompt), vocabulary));
        }
        let first = self.service.generate(request, Placement { beside: None, prefill }).await?;
        self.pins.extend(first.lineage.map(|lineage| (adapter, lineage)));
        self.entries[index].sent(first.route_history);
        let events = Abortable::new(first.events, aborts.remove(0));
        self.streams.push(
            ChoiceStream { choice, events, worker: first.worker, siblings: Some(aborts), last_token: None }
                .into_future(),
        );
        Ok(())
    }

    /// Applies one event and returns the choice that it was for, or none when all have ended. Safe to cancel.
    pub async fn advance(&mut self) -> Result<Option<usize>, Failure> {
        let Some((event, mut source)) = self.streams.next().await else { return Ok(None) };
        let (index, choice) = (source.choice, &mut self.choices[source.choice]);
        let had_ended = choice.finish_reason.is_some();
        let cut_off =
            || Event::Failed(Failure::Unavailable("the worker stopped before the answer was complete".into()));
        let bytes = match &event {
            Some(Event::Token(token)) => further_bytes(token),
            other => other.as_ref().map_or(0, Event::bytes),
        };
        let event = self.logprobs.grow(bytes).map_or_else(|failure| Some(Event::Failed(failure)), |()| event);
        match event.or_else(|| (!source.events.is_aborted()).then(cut_off)) {
            Some(Event::Started(started)) => self.begin(&mut source, *started)?,
            Some(Event::Token(token)) => {
                let now = Instant::now();
                telemetry::count_token(source.last_token.replace(now).map(|last| now - last));
                self.meter.iter_mut().for_each(Meter::count_token);
                choice.push(token, &self.model.vocabulary);
            }
            Some(Event::Speculated(tokens)) => choice.speculated += tokens as usize,
            Some(Event::Switched(version)) => choice.switch(*version),
            Some(Event::Experts(layer)) => choice.experts.add(*layer),
            Some(Event::Failed(failure)) => return Err(self.failure.insert(failure).clone()),
            _ if choice.awaits_experts => {
                choice.awaits_experts = false;
                if choice.routed_experts().is_none() && !matches!(choice.finish_reason, Some(FinishReason::Abort)) {
                    let why = "no worker gave the routed experts under the weights that made the answer";
                    return Err(self.failure.insert(Failure::Unavailable(why.into())).clone());
                }
            }
            end @ (Some(Event::Finished(Finish::Abort)) | None) => {
                choice.finish(FinishReason::Abort);
                // Siblings that have yet to be submitted end with it.
                source.siblings.iter().flatten().for_each(|sibling| sibling.handle().abort());
                self.submit_siblings(&mut source, Started::default());
                // A worker that has ended every request is paused, and would not say what the experts were.
                if end.is_some() {
                    return Ok(Some(index));
                }
            }
            Some(Event::Finished(finish)) => choice.finish(finish.into()),
        }
        let choice = &mut self.choices[index];
        if !had_ended && let Some(events) = experts::fetch(&self.service, choice, source.worker) {
            (choice.awaits_experts, source.events) = (true, Abortable::new(events, AbortHandle::new_pair().1));
        }
        if choice.finish_reason.is_none() || choice.awaits_experts {
            self.streams.push(source.into_future());
        }
        Ok(Some(index))
    }

    /// Takes a sample's `Started`. That of a prompt's first sample speaks for its siblings too.
    fn begin(&mut self, source: &mut ChoiceStream, started: Started) -> Result<(), Failure> {
        let choice = &mut self.choices[source.choice];
        let fingerprint: Arc<str> = system_fingerprint(&self.model.card, started.lineage).into();
        choice.begin(&started, Arc::clone(&fingerprint));
        if source.siblings.is_none() {
            return Ok(());
        }
        let (request, cached) = (&choice.prompt.request, started.cached.total());
        telemetry::count_started(request.prompt.len(), &started, self.arrived.elapsed());
        self.meter.iter_mut().for_each(|meter| meter.count_prompt(request.prompt.len() as u64, cached.into()));
        let adapter = request.namespace.adapter.clone();
        if !started.follows_update && *self.lineages.entry(adapter).or_insert(started.lineage) != started.lineage {
            let why = "a worker was lost, and the prompts reached workers with different weights or numerics";
            return Err(self.failure.insert(Failure::Unavailable(why.into())).clone());
        }
        self.entries[choice.prompt_index].started(&started, fingerprint);
        self.submit_siblings(source, started);
        Ok(())
    }

    /// Frees the top and asked logprobs of a choice's tokens from `first` on, which have been sent.
    pub fn free_top_logprobs(&mut self, choice: usize, first: usize) {
        for token in &mut self.choices[choice].tokens[first..] {
            self.logprobs.shrink(further_bytes(token));
            (token.top, token.asked) = Default::default();
        }
    }

    /// Sends a prompt's other samples to the worker that has just cached it, unless that has been done.
    fn submit_siblings(&mut self, first: &mut ChoiceStream, started: Started) {
        let (worker, Some(aborts)) = (first.worker, first.siblings.take()) else { return };
        let (prompt, started) = (Arc::clone(&self.choices[first.choice].prompt), Arc::new(started));
        let fingerprint = self.choices[first.choice].fingerprint.clone();
        for choice in &mut self.choices[first.choice..][..prompt.samples as usize] {
            choice.started = Arc::clone(&started);
            fingerprint.iter().for_each(|fingerprint| choice.begin(&started, Arc::clone(fingerprint)));
        }
        for (sample, abort) in (1..).zip(aborts) {
            let mut request = prompt.request.clone();
            request.sampling.sample = sample;
            request.prompt_scoring = None;
            request.lineage = Some(started.lineage);
            let events = Abortable::new(beside(Arc::clone(&self.service), request, worker), abort);
            let choice = first.choice + sample as usize;
            self.streams.push(ChoiceStream { choice, events, worker, siblings: None, last_token: None }.into_future());
        }
    }
}

/// The memory of a token's top and asked logprobs.
fn further_bytes(token: &Scored) -> usize {
    token.bytes() - size_of::<Scored>()
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.meter.iter_mut().filter(|_| self.failure.is_none()).for_each(Meter::count_abandoned);
        let prompts = self.choices.chunk_by(|a, b| a.prompt_index == b.prompt_index);
        self.entries.drain(..).zip(prompts).for_each(|(entry, samples)| entry.close(samples, self.failure.as_ref()));
    }
}
