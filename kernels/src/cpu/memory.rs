//! Memory for weights and buffers, and the two ways that a buffer is laid out.

use baton_hicache::huge_pages::HUGE_PAGE_BYTES;
use memmap2::{MmapOptions, MmapRaw};

use super::vector::LINE;
use crate::BackendError;

/// Allocations share mappings of at least this size, so that only the end of a mapping leaves a huge page part empty.
const MAPPING_BYTES: usize = 1 << 30;

/// Values in a block, which is one cache line.
pub const BLOCK: usize = LINE / size_of::<f32>();

/// A bump allocator of zeroed memory, which lives as long as the allocator does. The system backs a page only once it
/// is used.
#[derive(Default)]
pub struct BumpAllocator {
    mappings: Vec<MmapRaw>,
    /// Bytes taken from the last mapping.
    used: usize,
}

impl BumpAllocator {
    /// Room for `count` values, aligned to a cache line.
    pub fn take<T>(&mut self, count: usize) -> Result<SendPtr<T>, BackendError> {
        let refuse = |cause: &dyn std::fmt::Display| {
            BackendError::OutOfMemory(format!("cannot map {count} values of {} bytes: {cause}", size_of::<T>()))
        };
        let bytes = std::alloc::Layout::array::<T>(count).map_err(|error| refuse(&error))?.size();
        if self.mappings.last().is_none_or(|last| last.len() - self.used < bytes) {
            let len = bytes.next_multiple_of(HUGE_PAGE_BYTES).max(MAPPING_BYTES);
            let mapping = MmapOptions::new().len(len).no_reserve_swap().map_anon().map_err(|error| refuse(&error))?;
            // Every step reads every weight, so small TLB entries are costly. The advice is only a hint.
            #[cfg(target_os = "linux")]
            let _ = mapping.advise(memmap2::Advice::HugePage);
            self.mappings.push(mapping.into());
            self.used = 0;
        }
        let start = self.mappings[self.mappings.len() - 1].as_mut_ptr().wrapping_add(self.used);
        self.used += bytes.next_multiple_of(LINE);
        Ok(SendPtr(start.cast()))
    }

    /// A copy of `values`.
    pub fn keep<T: Copy>(&mut self, values: &[T]) -> Result<SendPtr<T>, BackendError> {
        let address = self.take::<T>(values.len())?;
        // SAFETY: the room is new, and of this size.
        unsafe { address.at(0).copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        Ok(address)
    }

    /// Gives back the last `count` values that were taken, which nothing has written to.
    pub fn give_back<T>(&mut self, count: usize) {
        self.used -= count * size_of::<T>() / LINE * LINE;
    }
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[allow(dead_code, reason = "it is read through pointers")] [f32; BLOCK]);

/// Scratch memory that starts at a cache line, and grows as needed.
#[derive(Default)]
pub struct Aligned(Vec<Line>);

impl Aligned {
    /// The first `len` values. They are whatever was last left there.
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> &mut [f32] {
        if self.0.len() * BLOCK < len {
            self.0.resize(len.div_ceil(BLOCK), Line([0.0; BLOCK]));
        }
        // SAFETY: the lines hold that many values.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr().cast(), len) }
    }
}

/// A pointer that the tasks of a job share. Each writes only to the part that its items name.
#[derive(Clone, Copy)]
pub struct SendPtr<T>(pub *mut T);

// SAFETY: it is only an address, and each use of it is `unsafe`.
unsafe impl<T> Send for SendPtr<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for SendPtr<T> {}

impl<T> SendPtr<T> {
    /// The address of value `index`.
    #[inline(always)]
    pub fn at(&self, index: usize) -> *mut T {
        self.0.wrapping_add(index)
    }
}

/// Prevents false sharing: it keeps what one thread writes off the cache lines that another is reading.
#[derive(Default)]
#[repr(C, align(128))]
pub struct CachePadded<T>(pub T);

/// Rows of f32 values, in blocks. A row is padded to whole panels of any path.
#[derive(Clone, Copy)]
pub struct Grid {
    base: SendPtr<f32>,
    /// From a value to the one below it.
    pub row_stride: usize,
    /// From a block to the next one of its row.
    pub block_stride: usize,
}

impl Grid {
    /// Values that either layout needs for up to `rows` rows.
    pub fn capacity(rows: usize, width: usize) -> usize {
        (rows | 1).saturating_mul(Self::padded(width))
    }

    /// `[row][column]`.
    pub fn by_row(base: SendPtr<f32>, width: usize) -> Self {
        Self { base, row_stride: Self::padded(width), block_stride: BLOCK }
    }

    /// `[block][row][column]`, for the inputs of a matrix: any tile's rows lie at constant offsets, and threads that
    /// write different columns share no cache line.
    pub fn by_block(base: SendPtr<f32>, rows: usize) -> Self {
        Self { base, row_stride: BLOCK, block_stride: (rows | 1) * BLOCK }
    }

    /// A panel fits after any column. Strides are odd numbers of cache lines, so that they spread over the cache's sets.
    fn padded(width: usize) -> usize {
        width.next_multiple_of(2 * BLOCK) + 3 * BLOCK
    }

    /// The columns from `column` on, which starts a panel of any path.
    pub fn starting_at(self, column: usize) -> Self {
        assert!(column.is_multiple_of(2 * BLOCK), "a shard starts inside a panel");
        self.after(column)
    }

    /// The columns from any `column` on, of a grid that is laid out [`by_row`](Self::by_row).
    pub fn after(self, column: usize) -> Self {
        Self { base: SendPtr(self.at(0, column)), ..self }
    }

    /// The rows from `row` on.
    pub fn below(self, row: usize) -> Self {
        Self { base: SendPtr(self.at(row, 0)), ..self }
    }

    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *mut f32 {
        self.base.at(row * self.row_stride + column / BLOCK * self.block_stride + column % BLOCK)
    }

    /// The first `len` values of a row of a grid that is laid out [`by_row`](Self::by_row).
    ///
    /// # Safety
    /// The grid must have them, and nothing else may use them meanwhile.
    #[inline(always)]
    pub unsafe fn row<'a>(self, row: usize, len: usize) -> &'a mut [f32] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.at(row, 0), len) }
    }

    /// Sets the values of `row` from `column` on.
    ///
    /// # Safety
    /// The grid must have them, and nothing else may use them meanwhile.
    #[inline(always)]
    pub unsafe fn write(self, row: usize, column: usize, values: &[f32]) {
        let (blocks, _) = values.as_chunks::<BLOCK>();
        let blocks = if column.is_multiple_of(BLOCK) { blocks } else { &[] };
        // SAFETY: the caller's promise.
        unsafe {
            for (index, &block) in blocks.iter().enumerate() {
                self.at(row, column + index * BLOCK).cast::<[f32; BLOCK]>().write(block);
            }
            for (index, &value) in values.iter().enumerate().skip(blocks.len() * BLOCK) {
                self.at(row, column + index).write(value);
            }
        }
    }

    /// Fills `values` from `row`, from `column` on.
    ///
    /// # Safety
    /// The grid must have them, and nothing may write to them meanwhile.
    pub unsafe fn read(self, row: usize, column: usize, values: &mut [f32]) {
        let aligned = if column.is_multiple_of(BLOCK) { values.len() / BLOCK * BLOCK } else { 0 };
        let (blocks, rest) = values.split_at_mut(aligned);
        // SAFETY: the caller's promise.
        unsafe {
            for (index, block) in blocks.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
                *block = self.at(row, column + index * BLOCK).cast::<[f32; BLOCK]>().read();
            }
            for (index, value) in rest.iter_mut().enumerate() {
                *value = self.at(row, column + aligned + index).read();
            }
        }
    }

    /// Zeroes `row` from column `width` to the end of that block.
    ///
    /// # Safety
    /// As for [`write`](Self::write).
    #[inline(always)]
    pub unsafe fn pad(self, row: usize, width: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.write(row, width, &[0.0; BLOCK][..width.next_multiple_of(BLOCK) - width]) }
    }
}
