//! The search for goodput: double or halve the rate until one passes and one does not, and then bisect.

use serde::Serialize;

const MAX_DOUBLINGS: u8 = 12;
/// Halvings are few, because each takes twice as long as the last.
const MAX_HALVINGS: u8 = 4;

#[derive(Debug, PartialEq, Serialize)]
pub struct Goodput {
    /// The highest rate that a run which passed really sustained.
    pub requests_per_second: Option<f64>,
    /// The lowest rate that did not pass. With none, the server's goodput may be higher.
    pub failing_rate: Option<f64>,
}

pub struct Search {
    next: Option<f64>,
    passing: Option<f64>,
    failing: Option<f64>,
    best: Option<f64>,
    steps: u8,
    refinements_left: u8,
}

impl Search {
    pub fn new(first_rate: f64, refinements: u8) -> Self {
        Self {
            next: Some(first_rate),
            passing: None,
            failing: None,
            best: None,
            steps: 0,
            refinements_left: refinements,
        }
    }

    pub fn next_rate(&self) -> Option<f64> {
        self.next
    }

    /// Takes the result of a run at the next rate.
    pub fn record(&mut self, passed: bool, sustained: Option<f64>) {
        if passed {
            self.passing = self.next;
            self.best = self.best.into_iter().chain(sustained).reduce(f64::max);
        } else {
            self.failing = self.next;
        }
        self.steps += 1;
        self.next = match (self.passing, self.failing) {
            (Some(low), Some(high)) if self.refinements_left > 0 => {
                self.refinements_left -= 1;
                Some((low * high).sqrt())
            }
            (Some(low), None) if self.steps <= MAX_DOUBLINGS => Some(2.0 * low),
            (None, Some(high)) if self.steps <= MAX_HALVINGS => Some(high / 2.0),
            _ => None,
        };
    }

    pub fn goodput(&self) -> Goodput {
        Goodput { requests_per_second: self.best, failing_rate: self.failing }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The goodput of a server that passes up to `capacity`, as found by a client that can send at `fastest`.
    fn search(first_rate: f64, capacity: f64, fastest: f64) -> Goodput {
        let mut search = Search::new(first_rate, 4);
        while let Some(sent) = search.next_rate().map(|rate| rate.min(fastest)) {
            search.record(sent <= capacity, Some(sent));
        }
        search.goodput()
    }

    #[test]
    fn it_closes_in_on_the_capacity_from_either_side() {
        for first_rate in [0.1, 7.0, 100.0] {
            let goodput = search(first_rate, 7.3, f64::MAX);
            let (low, high) = (goodput.requests_per_second.unwrap(), goodput.failing_rate.unwrap());
            assert!(low <= 7.3 && 7.3 < high && high / low < 1.05, "{goodput:?}");
        }
    }

    #[test]
    fn it_ends_without_a_bracket_and_claims_no_rate_that_was_not_sustained() {
        assert_eq!(search(1.0, 0.0, f64::MAX), Goodput { requests_per_second: None, failing_rate: Some(0.0625) });
        assert_eq!(search(1.0, 1e9, 50.0), Goodput { requests_per_second: Some(50.0), failing_rate: None });
    }
}
