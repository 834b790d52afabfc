//! A LoRA adapter in the form that PEFT saves.

use std::path::Path;

use baton_program::{Adapter, Program};

use crate::{Architecture, Result};

/// An adapter that has been checked against its base model.
#[derive(Debug)]
pub struct Lora {
    digest: String,
}

impl Lora {
    /// Reads the folder `path`, and refuses by name any option or tensor that would not be applied to `base`.
    pub fn open(path: &Path, base: &Architecture) -> Result<Self> {
        Err(base.unsupported(format!("the adapter {} cannot be read", path.display())))
    }

    /// BLAKE3, in hex, of all that affects the arithmetic. It does not depend on where the files are.
    pub fn digest(&self) -> &str {
        &self.digest
    }

    /// What the rank that runs `program` needs of it.
    pub fn for_program(&self, _program: &Program) -> Result<Adapter> {
        Ok(Adapter::default())
    }
}
