//! Keeps a storage folder within its cap. Every change to its size is made under one lock that all of its workers
//! share.
//!
//! The page files are the source of truth. The file `ledger` holds only the lock and a count of their bytes. The count
//! is raised before a file grows and lowered after one is removed, so a killed worker leaves it too high, never too
//! low. A scan of the folder corrects the count and picks up to an eighth of the pages to evict next, so the cost of
//! an eviction does not grow with the folder.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use baton_hicache::{Owner, PageKey, TenantId};
use metrics::Counter;

use super::Recency;
use super::disk::Disk;
use super::eviction::{self, ScannedPage};
use super::page_dir::{Entry, PageDir, create_private, if_found, part_path, parts_in, recency_of};
use crate::part::Part;

const LEDGER: &str = "ledger";
/// The one temporary file. The lock's next holder removes whatever a killed worker left of it.
const INCOMING: &str = "incoming";
const BLOCK_BYTES: u64 = 4096;
/// Kept free for the ledger, the folder's parent, and what one more name may add to the folder.
const SLACK_BYTES: u64 = 8 * BLOCK_BYTES;

/// What a file of `len` bytes takes on disk.
fn bytes_on_disk(len: u64) -> u64 {
    len.next_multiple_of(BLOCK_BYTES)
}

/// The smallest cap that holds a page with `page_bytes` of tiles.
pub(super) fn min_capacity_bytes(page_bytes: usize) -> u64 {
    bytes_on_disk(page_bytes as u64) + 2 * BLOCK_BYTES + SLACK_BYTES
}

/// The ledger file while its lock is held, and the bytes of all pages.
struct LockedLedger {
    file: File,
    used_bytes: u64,
}

impl LockedLedger {
    /// Writes the count with its complement, so that a damaged ledger is detected.
    fn set(&mut self, used_bytes: u64) -> io::Result<()> {
        self.used_bytes = used_bytes;
        self.file.write_all_at([used_bytes.to_le_bytes(), (!used_bytes).to_le_bytes()].as_flattened(), 0)
    }

    fn read(file: &File) -> Option<u64> {
        let mut words = [[0; 8]; 2];
        file.read_exact_at(words.as_flattened_mut(), 0).ok()?;
        let [used_bytes, complement] = words.map(u64::from_le_bytes);
        (used_bytes == !complement).then_some(used_bytes)
    }

    fn subtract(&mut self, bytes: u64) -> io::Result<()> {
        self.set(self.used_bytes.saturating_sub(bytes))
    }
}

/// One worker's view of the folder's size and eviction order.
pub(super) struct FolderQuota {
    page_dir: PageDir,
    capacity_bytes: u64,
    /// The eviction victims from the last scan, the next one last. One that has been used since is skipped.
    victims: Vec<ScannedPage>,
    /// Whether this worker has scanned the folder. Each must once, since files may have been added while no worker ran.
    has_scanned: bool,
    evicted: Counter,
    /// Measures the disk under a path.
    disk: fn(&Path) -> io::Result<Disk>,
}

impl FolderQuota {
    pub fn new(page_dir: PageDir, capacity_bytes: u64, evicted: Counter) -> Self {
        Self { page_dir, capacity_bytes, victims: Vec::new(), has_scanned: false, evicted, disk: Disk::under }
    }

    /// Brings the folder within the cap. If another worker has the lock, the first write does so instead.
    pub fn trim(&mut self) -> io::Result<()> {
        let file = self.open()?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(()),
            locked => locked?,
        }
        let mut ledger = self.read_ledger(file)?;
        self.make_room(&mut ledger, 0, 0, (Recency::now(), TenantId::default())).map(drop)
    }

    /// Writes an object. Returns `false` if room could be made only by evicting a more recent page of its owner's.
    pub fn put(
        &mut self,
        key: &PageKey,
        part: &Part,
        object: &[u8],
        recency: Recency,
        owner: Owner,
    ) -> io::Result<bool> {
        let file = self.open()?;
        file.lock()?;
        let mut ledger = self.read_ledger(file)?;
        let needed = bytes_on_disk(object.len() as u64) + if Entry::of(key, part).split { BLOCK_BYTES } else { 0 };
        // A disk quota, or a lack of inodes, shows only when a write fails. Pages are then evicted for a second try.
        let mut attempt = |lacking| {
            Ok(self.make_room(&mut ledger, needed, lacking, (recency, owner.tenant))?
                && self.write(&mut ledger, (key, part), object, needed, (recency, owner)).map(|()| true)?)
        };
        attempt(0).or_else(|error: io::Error| match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded if attempt(2 * needed)? => Ok(true),
            _ => Err(error),
        })
    }

    fn write(
        &self,
        ledger: &mut LockedLedger,
        (key, part): (&PageKey, &Part),
        object: &[u8],
        needed: u64,
        (recency, owner): (Recency, Owner),
    ) -> io::Result<()> {
        let entry = Entry::of(key, part);
        let (entry_path, before) = (self.page_dir.entry_path(entry), self.measure(entry)?);
        ledger.set(ledger.used_bytes + needed)?;
        let incoming = self.page_dir.path.join(INCOMING);
        let written = write_private(&incoming, object).and_then(|()| {
            if entry.split {
                create_private(&entry_path)?;
            }
            fs::rename(&incoming, self.page_dir.object_path(key, part))?;
            eviction::set_owner(&entry_path, owner);
            File::open(&entry_path)?.set_modified(before.map_or(recency, |(was, _)| was.max(recency)).0)
        });
        if written.is_err() {
            if_found(fs::remove_file(&incoming))?;
        }
        let bytes = |measured: Option<(Recency, u64)>| measured.map_or(0, |(_, bytes)| bytes);
        ledger.set((ledger.used_bytes - needed + bytes(self.measure(entry)?)).saturating_sub(bytes(before)))?;
        written
    }

    /// The ledger is opened by name every time, since anyone may have emptied the folder.
    fn open(&self) -> io::Result<File> {
        let open = || private().read(true).create(true).open(self.page_dir.path.join(LEDGER));
        open().or_else(|_| create_private(&self.page_dir.path).and_then(|()| open()))
    }

    /// Cleans up after the lock's last holder, and reads the count. `file` is the ledger, locked.
    fn read_ledger(&mut self, file: File) -> io::Result<LockedLedger> {
        if_found(fs::remove_file(self.page_dir.path.join(INCOMING)))?;
        let trusted = LockedLedger::read(&file).filter(|_| self.has_scanned);
        let mut ledger = LockedLedger { file, used_bytes: trusted.unwrap_or(0) };
        if trusted.is_none() {
            self.scan(&mut ledger)?;
        }
        Ok(ledger)
    }

    /// Evicts until `needed` bytes fit in the cap and on the disk, and at least `lacking` have been freed.
    fn make_room(
        &mut self,
        ledger: &mut LockedLedger,
        needed: u64,
        lacking: u64,
        (recency, writer): (Recency, TenantId),
    ) -> io::Result<bool> {
        let overhead = bytes_on_disk(fs::metadata(&self.page_dir.path)?.len()) + SLACK_BYTES;
        let mut lacking = lacking.max((self.disk)(&self.page_dir.path).map_or(0, |disk| disk.shortfall(needed)));
        let mut at_last_scan = None;
        while lacking > 0 || ledger.used_bytes + overhead + needed > self.capacity_bytes {
            let Some(&ScannedPage { entry, recency: listed, owner, .. }) = self.victims.last() else {
                if at_last_scan == Some(ledger.used_bytes) {
                    return Ok(false);
                }
                self.scan(ledger)?;
                at_last_scan = Some(ledger.used_bytes);
                continue;
            };
            match self.measure(entry)? {
                Some((now, _)) if now == listed && now >= recency && owner.tenant == writer => return Ok(false),
                Some((now, bytes)) if now == listed => {
                    self.victims.pop();
                    self.evict(entry)?;
                    let freed = bytes.saturating_sub(self.measure(entry)?.map_or(0, |(_, left)| left));
                    self.evicted.increment(u64::from(freed > 0));
                    lacking = lacking.saturating_sub(freed);
                    ledger.subtract(freed)?;
                }
                _ => drop(self.victims.pop()),
            }
        }
        Ok(true)
    }

    fn evict(&self, entry: Entry) -> io::Result<()> {
        let path = self.page_dir.entry_path(entry);
        if entry.split {
            for part in parts_in(&path)? {
                if_found(fs::remove_file(part_path(&path, &part)))?;
            }
            // The folder stays if somebody has put a file of their own in it.
            let _ = fs::remove_dir(path);
        } else {
            if_found(fs::remove_file(path))?;
        }
        Ok(())
    }

    fn scan(&mut self, ledger: &mut LockedLedger) -> io::Result<()> {
        let mut pages = Vec::new();
        for entry in self.page_dir.entries()? {
            let entry = entry?;
            let Some((recency, bytes)) = self.measure(entry)? else { continue };
            pages.push(ScannedPage {
                entry,
                recency,
                bytes,
                owner: eviction::owner_of(&self.page_dir.entry_path(entry)),
            });
        }
        ledger.set(pages.iter().map(|page| page.bytes).sum())?;
        self.victims = eviction::victims(pages);
        self.has_scanned = true;
        Ok(())
    }

    /// A page's recency and the bytes that it takes, if it is there.
    fn measure(&self, entry: Entry) -> io::Result<Option<(Recency, u64)>> {
        let path = self.page_dir.entry_path(entry);
        let Some(metadata) = self.page_dir.stat(entry)? else { return Ok(None) };
        let mut bytes = bytes_on_disk(metadata.len());
        if entry.split {
            for part in parts_in(&path)? {
                bytes += if_found(fs::symlink_metadata(part_path(&path, &part)))?
                    .map_or(0, |file| bytes_on_disk(file.len()));
            }
        }
        Ok(Some((recency_of(&metadata)?, bytes)))
    }
}

fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    options
}

/// The file is not synced. An object that a power cut tears fails its digest.
fn write_private(path: &Path, bytes: &[u8]) -> io::Result<()> {
    private().create_new(true).open(path)?.write_all(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DISK_BYTES: u64 = 100 * BLOCK_BYTES;

    /// A disk that holds nothing but the folder.
    fn small_disk(folder: &Path) -> io::Result<Disk> {
        let used: u64 = fs::read_dir(folder)?.map(|file| bytes_on_disk(file.unwrap().metadata().unwrap().len())).sum();
        Ok(Disk { total_bytes: DISK_BYTES, free_bytes: DISK_BYTES - used })
    }

    #[test]
    fn a_folder_on_a_disk_smaller_than_its_cap_leaves_room_and_keeps_the_newest_pages() {
        let root = tempfile::tempdir().unwrap();
        let page_dir = PageDir::under(root.path());
        let mut quota =
            FolderQuota { disk: small_disk, ..FolderQuota::new(page_dir.clone(), u64::MAX / 2, Counter::noop()) };
        let (key, now) = (|number: u8| PageKey::from_bytes([number; 32]), Recency::now());
        for number in 0..200 {
            let recency = now.at_depth(1_000_000_000 * (200 - usize::from(number)));
            assert!(quota.put(&key(number), &Part::Whole, b"page", recency, Owner::default()).unwrap());
        }
        assert_eq!(small_disk(&page_dir.path).unwrap().free_bytes, DISK_BYTES / 20);
        // The ledger takes one block.
        let kept: Vec<u8> = (0..200).filter(|&number| !page_dir.list(&key(number)).unwrap().is_empty()).collect();
        assert_eq!(kept, Vec::from_iter(106..200));
    }
}
