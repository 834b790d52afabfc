//! Makes the root's memory cheap to fork.
//!
//! A fork copies an entry for each page, and an exit frees each. The vocabulary has tens of thousands of pages, so that
//! would cost more than compiling an ordinary grammar.

use baton_budget::release_free_memory;

/// Runs `build`, and then moves the main thread's heap to huge pages, if the system allows. Other threads allocate
/// elsewhere, so their forks leave these pages whole, and cannot use the free memory between them uncounted.
pub(super) fn in_huge_pages<T>(build: impl FnOnce() -> T) -> T {
    #[cfg(target_env = "gnu")]
    let start = glibc::keep_in_heap();
    let built = build();
    release_free_memory();
    #[cfg(target_env = "gnu")]
    glibc::collapse_from(start);
    built
}

#[cfg(target_env = "gnu")]
mod glibc {
    /// glibc's default for `M_MMAP_MAX`.
    const MAX_MAPPINGS: libc::c_int = 65_536;
    const HUGE_PAGE_BYTES: usize = 2 << 20;

    /// Keeps large blocks from getting mappings of their own, and returns the end of the heap.
    pub fn keep_in_heap() -> usize {
        // SAFETY: neither call takes a pointer, and `sbrk(0)` changes nothing.
        unsafe {
            libc::mallopt(libc::M_MMAP_MAX, 0);
            libc::sbrk(0).addr()
        }
    }

    pub fn collapse_from(start: usize) {
        // SAFETY: the range is within the heap, and the advice changes none of its bytes.
        unsafe {
            libc::mallopt(libc::M_MMAP_MAX, MAX_MAPPINGS);
            let end = libc::sbrk(0);
            // One page at a time, because the call stops at a page that is all free.
            for page in (start.next_multiple_of(HUGE_PAGE_BYTES)..end.addr()).step_by(HUGE_PAGE_BYTES) {
                libc::madvise(end.with_addr(page), HUGE_PAGE_BYTES.min(end.addr() - page), libc::MADV_COLLAPSE);
            }
        }
    }
}
