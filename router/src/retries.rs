//! Limits a request's retries, so that a poison request, one that kills its workers, cannot take the cluster down.
//!
//! All the requests on a dead worker look alike. The poison one is the one that keeps losing workers and makes no
//! progress.

use baton_request::Failure;

/// After this many lost workers with no token between them, a request is a suspect. Suspects are tried one at a time.
const QUARANTINE_AFTER: u32 = 2;
/// After this many lost workers with no token between them, a request fails.
const MAX_WITHOUT_PROGRESS: u32 = 4;
/// After this many lost workers in all, a request fails however far it got.
const MAX_LOSSES: u32 = 12;

#[derive(Default)]
pub(crate) struct Retries {
    all: u32,
    since_progress: u32,
    prefill: u32,
}

impl Retries {
    pub fn lost_decode(&mut self) {
        self.all += 1;
        self.since_progress += 1;
    }

    pub fn lost_prefill(&mut self) {
        self.prefill += 1;
    }

    pub fn progressed(&mut self) {
        (self.since_progress, self.prefill) = (0, 0);
    }

    pub fn is_suspect(&self) -> bool {
        self.since_progress >= QUARANTINE_AFTER
    }

    /// A suspect gets no prefill worker, so that it risks only one worker at a time.
    pub fn may_use_prefill(&self) -> bool {
        !self.is_suspect() && self.prefill < QUARANTINE_AFTER
    }

    pub fn check(&self) -> Result<(), Failure> {
        if self.since_progress < MAX_WITHOUT_PROGRESS && self.all < MAX_LOSSES {
            return Ok(());
        }
        let all = self.all;
        Err(Failure::Unavailable(format!("the request is not tried again: {all} workers failed while they had it")))
    }
}
