//! Tells a request that kills workers from those that were only there when one died.
//!
//! All the requests on a dead worker look alike. The guilty one is that which keeps losing workers and gets no further.

use baton_request::Failure;

/// After this many losses with no token between them, a request waits its turn to be tried apart from other suspects.
const SUSPECT: u32 = 2;
/// After this many it is failed.
const GUILTY: u32 = 4;
/// And after this many in all, however far it got.
const MOST: u32 = 12;

#[derive(Default)]
pub(crate) struct Losses {
    all: u32,
    since_progress: u32,
    prefill: u32,
}

impl Losses {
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
        self.since_progress >= SUSPECT
    }

    /// A suspect risks one worker at a time.
    pub fn may_use_prefill(&self) -> bool {
        !self.is_suspect() && self.prefill < SUSPECT
    }

    pub fn check(&self) -> Result<(), Failure> {
        if self.since_progress < GUILTY && self.all < MOST {
            return Ok(());
        }
        let all = self.all;
        Err(Failure::Unavailable(format!("the request is not tried again: {all} workers failed while they had it")))
    }
}
