//! A tier's page counts by cache group, for metrics and `/status`.

use crate::{MAX_GROUPS, PageCounts, Retention};

/// The page counts of each group of one tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GroupCounts(pub(crate) [Option<(Retention, PageCounts)>; MAX_GROUPS]);

impl GroupCounts {
    /// One for each group.
    pub fn iter(&self) -> impl Iterator<Item = PageCounts> {
        self.0.iter().flatten().map(|&(_, counts)| counts)
    }

    /// The sum over the sliding-window groups, which metrics and `/status` show.
    pub fn of_windows(&self) -> PageCounts {
        self.sum(|retention| matches!(retention, Retention::Window(_)))
    }

    /// The same for the groups that hold recurrent states.
    pub fn of_snapshots(&self) -> PageCounts {
        self.sum(|retention| retention == Retention::Snapshot)
    }

    fn sum(&self, counts_in: impl Fn(Retention) -> bool) -> PageCounts {
        let groups = self.0.iter().flatten().filter(|(retention, _)| counts_in(*retention));
        groups.fold(PageCounts::default(), |sum, (_, counts)| PageCounts {
            total: sum.total + counts.total,
            free: sum.free + counts.free,
            cached: sum.cached + counts.cached,
            held: sum.held + counts.held,
        })
    }
}
