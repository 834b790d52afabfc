//! A warp's part of each `wgmma` that has been issued and not yet waited for.
//!
//! Until the wait, an accumulator holds a NaN that names its result. A `mov` passes that on, as compilers expect it to,
//! and the next `wgmma` looks it up. Any other use gives NaN.

use std::collections::VecDeque;

use super::registers::{LANES, Row};

/// A signalling NaN, which no arithmetic gives. The bits below hold a product's serial number and a register's index.
const PLACEHOLDER: u32 = 0x7fa0_0000;
const INDEX_BITS: u32 = 7;
const SERIALS: u32 = 1 << 14;

/// A bit for each of the warp's 16 rows.
pub type RowSet = u16;

pub struct Product {
    /// One for each accumulator register.
    pub results: Vec<Row>,
    /// The time at which it was issued.
    pub time: u32,
    /// Where each chunk of A lies in shared memory, and the rows that it goes into.
    pub a_chunks: Vec<(usize, RowSet)>,
    /// The serial number of the unfinished product that it adds to.
    pub continues: Option<u32>,
    pub spoiled: RowSet,
    pub group: u32,
}

#[derive(Default)]
pub struct Products {
    pub is_fenced: bool,
    pub committed: u32,
    pending: VecDeque<Product>,
    /// The serial number of the first that is pending.
    first: u32,
}

/// The serial number and register index that a placeholder names.
pub fn named_by(row: &Row) -> Option<(u32, usize)> {
    let name = row[0] ^ PLACEHOLDER;
    (name < SERIALS << INDEX_BITS).then_some((name >> INDEX_BITS, name as usize % (1 << INDEX_BITS)))
}

impl Products {
    /// The value that a register has, or will have.
    pub fn resolve<'a>(&'a self, row: &'a Row) -> &'a Row {
        let result = |(serial, index): (u32, usize)| {
            self.pending.get((serial.wrapping_sub(self.first) % SERIALS) as usize)?.results.get(index)
        };
        named_by(row).and_then(result).unwrap_or(row)
    }

    /// Returns the placeholder of each of the product's results.
    pub fn push(&mut self, product: Product) -> impl Iterator<Item = u32> + use<> {
        let serial = (self.first + self.pending.len() as u32) % SERIALS;
        self.pending.push_back(product);
        PLACEHOLDER | (serial << INDEX_BITS)..
    }

    /// Takes the oldest product and its serial number, unless it is uncommitted or in the newest `spared` groups.
    pub fn pop(&mut self, spared: u32) -> Option<(u32, Product)> {
        let product = self.pending.pop_front_if(|product| product.group + spared < self.committed)?;
        let serial = self.first;
        self.first = (serial + 1) % SERIALS;
        Some((serial, product))
    }

    /// Turns some rows of a popped product into NaN, and the same rows of the products that add to it.
    pub fn spoil(&mut self, serial: u32, product: &mut Product, rows: RowSet) {
        if rows == 0 {
            return;
        }
        self.pending.iter_mut().filter(|next| next.continues == Some(serial)).for_each(|next| next.spoiled |= rows);
        for (index, result) in product.results.iter_mut().enumerate() {
            let is_spoiled = |lane: &usize| (rows >> (lane / 4 + 8 * (index / 2 % 2))) & 1 == 1;
            (0..LANES).filter(is_spoiled).for_each(|lane| result[lane] = !0);
        }
    }
}
