//! Programmatic dependent launch. Kernels still run one at a time, so the memory footprints of kernels that could
//! overlap are compared instead.

use std::ops::Range;

use crate::fault::{Result, ensure};

#[derive(Default)]
struct Addresses {
    ranges: Vec<Range<u64>>,
    /// How many ranges there were when they were last sorted and merged.
    tidy_len: usize,
}

impl Addresses {
    fn add(&mut self, range: Range<u64>) {
        match self.ranges[self.tidy_len..].last_mut() {
            Some(last) if (last.start..=last.end).contains(&range.start) => last.end = last.end.max(range.end),
            _ => self.ranges.push(range),
        }
        if self.ranges.len() > 2 * self.tidy_len + (1 << 16) {
            self.tidy();
        }
    }

    fn tidy(&mut self) {
        self.ranges.sort_by_key(|range| range.start);
        self.ranges.dedup_by(|next, kept| {
            let joins = next.start <= kept.end;
            if joins {
                kept.end = kept.end.max(next.end);
            }
            joins
        });
        self.tidy_len = self.ranges.len();
    }

    fn meets(&mut self, range: &Range<u64>) -> bool {
        if self.tidy_len < self.ranges.len() {
            self.tidy();
        }
        let index = self.ranges.partition_point(|other| other.end <= range.start);
        self.ranges.get(index).is_some_and(|other| other.start < range.end)
    }
}

/// The global memory that a kernel read and wrote.
pub struct Footprint {
    kernel: String,
    reads: Addresses,
    writes: Addresses,
}

/// What one kernel may overlap, and be overlapped by.
#[derive(Default)]
pub struct Overlap {
    /// The footprints of the kernels that may be running until this one's `griddepcontrol.wait`.
    earlier: Vec<Footprint>,
    /// This kernel's footprint, kept only if the next kernel may start early.
    own: Option<Footprint>,
    /// Whether some block waits before it lets the next kernel start. If so, the next cannot overlap the earlier ones.
    pub holds_dependents: bool,
}

impl Overlap {
    pub fn new(kernel: &str, earlier: Vec<Footprint>, has_dependent: bool) -> Self {
        let own = has_dependent.then(|| Footprint {
            kernel: kernel.to_owned(),
            reads: Addresses::default(),
            writes: Addresses::default(),
        });
        Self { earlier, own, holds_dependents: false }
    }

    pub fn is_possible(&self) -> bool {
        self.own.is_some() || !self.earlier.is_empty()
    }

    pub fn touch(&mut self, range: Range<u64>, writes: bool, has_waited: bool) -> Result {
        for other in self.earlier.iter_mut().filter(|_| !has_waited) {
            let was_written = other.writes.meets(&range);
            let races = was_written || (writes && other.reads.meets(&range));
            ensure!(
                !races,
                LaunchFailed,
                "race on {:#x}, which {} may still be {}: no griddepcontrol.wait comes first",
                range.start,
                other.kernel,
                if was_written { "writing" } else { "reading" }
            );
        }
        if let Some(own) = &mut self.own {
            if writes { own.writes.add(range) } else { own.reads.add(range) }
        }
        Ok(())
    }

    /// The footprints that the next kernel may overlap.
    pub fn finish(mut self) -> Vec<Footprint> {
        if self.holds_dependents || self.own.is_none() {
            self.earlier.clear();
        }
        self.earlier.extend(self.own);
        self.earlier
    }
}
