//! Shares a host's cores among the ranks that compute on them, whichever workers they belong to.
//!
//! Every rank has threads enough for the time when its worker is alone. While it computes, it holds a lease in a
//! [table](table) that the others read, and all of them work out the same [division](division). Nobody waits for anybody,
//! and a wrong entry costs only speed. A rank that dies, freezes or hangs stops renewing its lease.

mod division;
mod shared;
mod table;

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use baton_kernels::cpu::{Allowance, CoreShare, CpuOptions};
use metrics::Gauge;

use self::division::Demand;
pub(crate) use self::shared::SharedLease;
use self::table::CoreTable;
use crate::EngineConfig;

/// How long a rank that stops in the middle of a pass keeps its cores.
const LEASE: Duration = Duration::from_millis(500);
/// How long a rank keeps its cores after a pass. The next pass is planned on them.
const LINGER: Duration = Duration::from_millis(1);
/// How often a rank that is computing renews its lease and reads the others.
const READ_INTERVAL: Duration = Duration::from_micros(200);

/// The options for this rank's back end, and its share of the cores. If the table cannot be used, there is no share, and
/// the ranks that were started together get equal, fixed parts.
pub(crate) fn plan(config: &EngineConfig) -> (CpuOptions, Option<Box<dyn CoreShare>>) {
    let (cores, local_ranks) =
        (std::thread::available_parallelism().map_or(1, usize::from), config.ranks.local_ranks());
    let threads_among = |ranks: usize| config.threads.unwrap_or((cores / ranks).max(1));
    let demand = Demand { threads: threads_among(local_ranks), is_fixed: config.threads.is_some(), samples: false };
    let path = config.core_table.clone().unwrap_or_else(table::default_path);
    match Lease::new(path.clone(), table::core_set(cores), cores, demand) {
        // Loading holds no lease, so it must not spin.
        Ok(lease) => (CpuOptions { threads: demand.threads, spin: false, isa: config.isa }, Some(Box::new(lease))),
        Err(error) => {
            tracing::warn!("this worker cannot share cores with others, because it cannot use {path:?}: {error}");
            let ranks = config.gpu.seat.1.max(local_ranks);
            let threads = threads_among(ranks);
            (CpuOptions { threads, spin: threads * ranks <= cores, isa: config.isa }, None)
        }
    }
}

/// One rank's claim to its share of the cores.
struct Lease {
    table: CoreTable,
    cores: usize,
    demand: Demand,
    /// The ranks that held leases at the last reading, and what that left for this one.
    busy: Vec<(usize, Demand)>,
    allowance: Allowance,
    next_reading: Duration,
    threads_gauge: Gauge,
}

impl Lease {
    fn new(path: PathBuf, core_set: u64, cores: usize, demand: Demand) -> io::Result<Self> {
        Ok(Self {
            table: CoreTable::join(path, core_set)?,
            cores,
            demand,
            busy: Vec::new(),
            allowance: Allowance { threads: demand.threads, spin: false },
            next_reading: Duration::ZERO,
            threads_gauge: crate::telemetry::compute_threads(),
        })
    }

    fn renew(&mut self, now: Duration) -> Allowance {
        self.next_reading = now + READ_INTERVAL;
        self.table.hold(self.demand, now + LEASE);
        let busy = self.table.others(now).chain([(self.table.slot(), self.demand)]);
        if !busy.clone().eq(self.busy.iter().copied()) {
            self.busy = busy.collect();
            let threads = division::divide(self.cores, &self.busy);
            self.allowance =
                Allowance { threads: threads[threads.len() - 1], spin: threads.iter().sum::<usize>() <= self.cores };
            self.threads_gauge.set(self.allowance.threads as f64);
        }
        self.allowance
    }
}

impl CoreShare for Lease {
    fn begin_pass(&mut self, samples: bool) {
        self.demand.samples = samples;
        self.table.rejoin_if_removed();
        self.renew(table::now());
    }

    fn allowance(&mut self) -> Allowance {
        let now = table::now();
        if now < self.next_reading { self.allowance } else { self.renew(now) }
    }

    fn end_pass(&mut self) {
        self.table.hold(self.demand, table::now() + LINGER);
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;
    use std::path::Path;

    use super::*;

    const ALL: Demand = Demand { threads: 8, is_fixed: false, samples: false };

    fn lease(path: &Path, core_set: u64, demand: Demand) -> Lease {
        Lease::new(path.into(), core_set, 8, demand).unwrap()
    }

    #[test]
    fn a_rank_has_its_share_while_another_holds_a_lease_and_all_the_cores_otherwise() {
        let folder = tempfile::tempdir().unwrap();
        let [mut one, mut other] = [(); 2].map(|()| lease(&folder.path().join("cores"), 1, ALL));
        let start = table::now();
        assert_eq!(one.renew(start), Allowance { threads: 8, spin: true });
        assert_eq!(other.renew(start), Allowance { threads: 4, spin: true });
        assert_eq!(one.renew(start + LEASE / 2).threads, 4);
        assert_eq!(one.renew(start + LEASE).threads, 8, "the other has frozen");

        other.begin_pass(true);
        other.end_pass();
        assert_eq!(one.renew(table::now() + LINGER).threads, 8);
    }

    #[test]
    fn threads_sleep_at_once_while_they_outnumber_the_cores() {
        let folder = tempfile::tempdir().unwrap();
        let (path, now) = (folder.path().join("cores"), table::now());
        let [mut one, mut other] = [(); 2].map(|()| lease(&path, 1, Demand { is_fixed: true, ..ALL }));
        assert_eq!(one.renew(now), Allowance { threads: 8, spin: true });
        assert_eq!(other.renew(now), Allowance { threads: 8, spin: false });
    }

    #[test]
    fn leases_on_other_cores_or_from_an_earlier_boot_do_not_count() {
        let folder = tempfile::tempdir().unwrap();
        let (path, now) = (folder.path().join("cores"), table::now());
        let [mut one, mut elsewhere, mut earlier] = [1, 2, 1].map(|core_set| lease(&path, core_set, ALL));
        elsewhere.renew(now);
        earlier.renew(now + Duration::from_secs(3600));
        assert_eq!(one.renew(now).threads, 8);
    }

    #[test]
    fn a_rank_that_has_ended_frees_its_slot() {
        let folder = tempfile::tempdir().unwrap();
        let slot_of = |lease: &Lease| lease.table.slot();
        let [first, second] = [(); 2].map(|()| lease(&folder.path().join("cores"), 1, ALL));
        assert_eq!([&first, &second].map(slot_of), [0, 1]);
        drop(first);
        assert_eq!(slot_of(&lease(&folder.path().join("cores"), 1, ALL)), 0);
    }

    #[test]
    fn ranks_meet_again_after_their_table_is_removed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("cores");
        let mut old = lease(&path, 1, ALL);
        fs::remove_file(&path).unwrap();
        let mut new = lease(&path, 1, ALL);
        old.begin_pass(false);
        let now = table::now();
        new.renew(now);
        assert_eq!(old.renew(now).threads, 4);
    }

    #[test]
    fn a_file_that_is_not_a_private_table_is_refused_and_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let [table, link, notes] = ["table", "link", "notes"].map(|name| folder.path().join(name));
        let refusal = |path: &Path| Lease::new(path.into(), 1, 8, ALL).err().expect("it is refused").to_string();
        drop(lease(&table, 1, ALL));
        assert_eq!(fs::metadata(&table).unwrap().permissions().mode() & 0o777, 0o600);
        std::os::unix::fs::symlink(&table, &link).unwrap();
        assert!(refusal(&link).contains("symbolic link"));
        fs::set_permissions(&table, Permissions::from_mode(0o660)).unwrap();
        assert!(refusal(&table).contains("not private"));
        fs::write(&notes, "notes").unwrap();
        fs::set_permissions(&notes, Permissions::from_mode(0o600)).unwrap();
        assert!(refusal(&notes).contains("not a table"));
        assert_eq!(fs::read(&notes).unwrap(), b"notes");
    }
}
