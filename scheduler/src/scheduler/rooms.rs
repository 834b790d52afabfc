//! What follows from a peer's messages. A room is one hand-off or one fetch.

use baton_request::{Request, Stop};
use baton_transfer::protocol::{Claim, RoomId, ToDecode, ToPrefill};

use super::Scheduler;
use crate::imports::ImportEnd;
use crate::restore::Job;
use crate::sequence::{Goal, Sequence};
use crate::{Action, Intake, Tick};

const STALLED: &str = "it has stalled";

impl Scheduler {
    pub(super) fn set_intake(&mut self, intake: Intake) {
        self.intake = intake;
        if intake == Intake::Stalled {
            self.refuse_all(STALLED);
        }
    }

    pub(super) fn refuse_all(&mut self, reason: &str) {
        self.exports.rooms().into_iter().for_each(|room| self.refuse(room, reason.into()));
    }

    pub(super) fn on_prefill_message(&mut self, room: RoomId, message: ToDecode) {
        let end = self.imports.message(room, message, &mut self.cache.tiers, &mut self.out);
        self.import_ended(end);
    }

    pub(super) fn on_decode_message(&mut self, room: RoomId, message: ToPrefill) {
        match message {
            ToPrefill::Claim(_) | ToPrefill::Fetch(_) if let Some(reason) = self.closed_because() => {
                self.refuse(room, reason.into());
            }
            ToPrefill::Claim(claim) => {
                if let Err(refusal) = self.claim(room, *claim) {
                    self.refuse(room, refusal);
                }
            }
            ToPrefill::Fetch(fetch) => {
                if self.exports.contains(room) || !self.exports.fetch(room, &fetch, &mut self.cache, &mut self.out) {
                    self.refuse(room, "it does not hold the pages".into());
                }
            }
            ToPrefill::Release if self.exports.contains(room) => {
                // A sequence that still runs has yet to pass its check.
                if !self.exports.release(room).is_some_and(|id| self.queue.running.contains_key(&id)) {
                    self.close_export(room, ToDecode::Intact);
                }
            }
            ToPrefill::Release | ToPrefill::Cancel => {
                self.exports.check_offered(room, &mut self.cache, &mut self.out);
                self.refuse(room, "the room has ended".into());
            }
        }
    }

    fn closed_because(&self) -> Option<&'static str> {
        match self.intake {
            _ if !self.variants.catalog.has_pool => Some("it has released its memory"),
            Intake::Claims | Intake::Fetches => None,
            Intake::Draining => Some("it is draining"),
            Intake::Stalled => Some(STALLED),
        }
    }

    /// Queues the prompt that a decode worker has claimed, or says why not.
    fn claim(&mut self, room: RoomId, claim: Claim) -> Result<(), String> {
        if self.intake != Intake::Claims {
            return Err("it is not a prefill worker".into());
        }
        let Claim { prompt, namespace, have_pages, scoring, hint, priority, cache_share, asked_tokens, .. } = claim;
        let variant =
            self.variants.of_lineage(&namespace.adapter, claim.lineage).ok_or("the workers differ in weights")?;
        // Claims on the old weights would keep new ones waiting for their place.
        if !self.variants.catalog.has_weights {
            return Err("it has no weights at present".into());
        }
        let (stop, lineage) = (Stop { max_tokens: Some(0), ..Stop::default() }, Some(claim.lineage));
        let request = Request {
            prompt,
            namespace,
            prompt_scoring: scoring,
            asked_tokens,
            stop,
            hint,
            lineage,
            ..Request::default()
        };
        self.check(&request).map_err(|refusal| refusal.to_string())?;
        // A worker without priorities ignores a claim's, and does not refuse it.
        let request = Request { priority, cache_share, ..request };
        let sequence = Sequence::new(request, variant, Goal::Export(room), None, &self.config);
        let boundary = sequence.cacheable().len();
        if self.exports.contains(room) || have_pages as usize > boundary {
            return Err("the claim broke the protocol".into());
        }
        let tenant = sequence.owner.tenant;
        let id = self.queue.push(sequence, &mut self.cache.tiers, &self.config, &mut self.out);
        self.queue.tenants.charge_reported(tenant, claim.tenant_tokens);
        self.exports.open(room, Some(id), have_pages as usize, boundary);
        Ok(())
    }

    /// Ends a room that a peer opened, whether or not it got as far as an export.
    pub(super) fn refuse(&mut self, room: RoomId, reason: String) {
        let verdict = ToDecode::Revoked(format!("the prefill worker gave up: {reason}"));
        if self.exports.contains(room) {
            self.close_export(room, verdict);
        } else {
            self.out.push(Action::ToDecode(room, verdict));
        }
    }

    pub(super) fn close_export(&mut self, room: RoomId, verdict: ToDecode) {
        if let Some(sequence) = self.exports.close(room, verdict, &mut self.cache.tiers, &mut self.out) {
            self.remove(sequence);
        }
    }

    /// Goes on with the sequence of a fetch or a hand-off, if one has ended. After a failed hand-off it is computed here.
    pub(super) fn import_ended(&mut self, end: Option<ImportEnd>) {
        let Some((room, id, result)) = end else { return };
        if self.queue.awaits(id, &[Job::Room(room)]) {
            return self.restored(id, result.map_or(0, |imported| imported.pages));
        }
        match result {
            Ok(imported) => {
                let running = self.queue.running.get_mut(&id).expect("a room ends with its sequence");
                running.imported(imported, &mut self.cache, &mut self.out);
            }
            Err(reason) => {
                self.out.counters.failed_imports += 1;
                self.requeue(id).expect("a room ends with its sequence").fall_back(reason);
            }
        }
    }

    /// Ends the rooms whose deadline has passed.
    pub(super) fn expire_rooms(&mut self, now: Tick) {
        let timeout = self.config.handoff_timeout;
        let overdue = |(room, deadline): (RoomId, Tick)| (deadline <= now).then_some(room);
        for room in self.imports.deadlines().filter_map(overdue).collect::<Vec<_>>() {
            let reason = format!("the transfer stalled for {timeout:?}");
            let end = self.imports.fail(room, reason, &mut self.cache.tiers, &mut self.out);
            self.import_ended(end);
        }
        for room in self.exports.deadlines().filter_map(overdue).collect::<Vec<_>>() {
            self.refuse(room, format!("the pages were not pulled within {timeout:?}"));
        }
    }
}
