//! The PTX interpreter: text is parsed, each instruction becomes a closure over rows of 32 lanes, and a launch runs
//! those closures a warp at a time.

mod barriers;
mod builder;
mod compile;
mod decoder;
mod divergence;
mod kernel;
mod launch;
mod mbarrier;
mod ops;
mod order;
mod overlap;
mod parse;
mod products;
mod registers;
mod rounding;
mod shared;
mod spaces;
mod syntax;
mod tokens;
mod types;
mod warp;

use std::collections::HashMap;
use std::sync::Arc;

pub use kernel::Kernel;
pub use launch::Shape;
pub use overlap::{Footprint, Overlap};
pub use rounding::{Rounding, round};
pub use types::Format;

use crate::fault::Result;
use crate::memory::Memory;
use types::Space;

pub struct Module {
    pub kernels: HashMap<String, Arc<Kernel>>,
    /// The address and size of each `.global` and `.const` variable.
    pub globals: HashMap<String, (u64, usize)>,
}

impl Module {
    pub fn load(text: &str, memory: &mut Memory) -> Result<Self> {
        let source = parse::parse(text)?;
        let mut globals = HashMap::new();
        for variable in source.variables.iter().filter(|variable| variable.space == Space::Global) {
            let address = memory.allocate(variable.bytes, true)?;
            let bytes = memory.bytes_mut(address, variable.bytes)?;
            bytes.fill(0);
            bytes[..variable.initial.len()].copy_from_slice(&variable.initial);
            globals.insert(variable.name.to_owned(), (address, variable.bytes));
        }
        let entries = source.functions.iter().filter(|function| function.is_entry);
        let build = |entry: &syntax::Function| {
            Ok((entry.name.to_owned(), Arc::new(compile::compile(&source, &globals, entry)?)))
        };
        Ok(Self { kernels: entries.map(build).collect::<Result<_>>()?, globals })
    }
}
