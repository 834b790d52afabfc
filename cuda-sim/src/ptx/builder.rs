//! The state of a kernel that is being compiled: its scopes, and the rows, offsets and labels that its names resolve
//! to.

use std::collections::HashMap;

use super::kernel::Kernel;
use super::registers::{Predicate, Register, rows};
use super::syntax::{Operand, Source, Target, Variable};
use super::types::{Space, Type};
use crate::fault::{Result, fault};

#[derive(Clone)]
pub enum Binding {
    Register(Register, Type),
    /// A variable, with a register that holds its address within its space.
    Symbol(Space, Register),
    Label(usize),
    Targets(Vec<usize>),
}

pub struct Builder<'a> {
    pub kernel: Kernel,
    pub source: &'a Source<'a>,
    pub globals: &'a HashMap<String, (u64, usize)>,
    /// The open scopes, innermost last. The first holds the module's variables that this kernel has used.
    pub scopes: Vec<HashMap<&'a str, Binding>>,
    /// Where `ret` goes in each call being inlined.
    pub returns: Vec<usize>,
    /// The rows that each `mov` goes from and to.
    pub moves: Vec<[u32; 2]>,
}

impl<'a> Builder<'a> {
    pub fn target(&self) -> Target {
        self.source.target
    }

    pub fn row(&mut self) -> u32 {
        self.kernel.row_count += 1;
        self.kernel.row_count - 1
    }

    pub fn constant(&mut self, value: u64) -> Register {
        let [low, high] = [value as u32, (value >> 32) as u32].map(|word| {
            let row = self.kernel.constants.get(&word).copied().unwrap_or_else(|| self.row());
            self.kernel.constants.insert(word, row);
            row
        });
        Register { low, high }
    }

    pub fn lookup(&mut self, name: &str) -> Result<Binding> {
        if let Some(binding) = self.scopes.iter().rev().find_map(|scope| scope.get(name)) {
            return Ok(binding.clone());
        }
        let variable = self.source.variables.iter().find(|variable| variable.name == name);
        let variable = variable.ok_or_else(|| fault!(InvalidPtx, "unknown name `{name}`"))?;
        let binding = self.place(variable)?;
        self.scopes[0].insert(variable.name, binding.clone());
        Ok(binding)
    }

    pub fn label(&mut self, name: &str) -> Result<usize> {
        match self.lookup(name)? {
            Binding::Label(label) => Ok(label),
            _ => Err(fault!(InvalidPtx, "`{name}` is not a label")),
        }
    }

    pub fn new_label(&mut self) -> usize {
        self.kernel.labels.push(0);
        self.kernel.labels.len() - 1
    }

    pub fn place(&mut self, variable: &Variable) -> Result<Binding> {
        let (space, address) = match variable.space {
            Space::Shared if variable.bytes == 0 => {
                self.kernel.dynamic_shared_alignment = self.kernel.dynamic_shared_alignment.max(variable.alignment);
                return Ok(Binding::Symbol(Space::Shared, Register::narrow(rows::DYNAMIC_SHARED_BASE)));
            }
            Space::Shared => {
                let start = self.kernel.next_shared_offset(variable.alignment);
                self.kernel.shared_variables.push(start..start + variable.bytes);
                (Space::Shared, start as u64)
            }
            // A call's arguments are private to a thread, like its local memory.
            Space::Local | Space::Param => {
                let start = self.kernel.local_bytes.next_multiple_of(variable.alignment);
                self.kernel.local_bytes = start + variable.bytes;
                (Space::Local, start as u64)
            }
            Space::Cluster => return Err(fault!(InvalidPtx, "`{}` cannot belong to a cluster", variable.name)),
            Space::Global | Space::Generic => match self.globals.get(variable.name) {
                Some((address, _)) => (Space::Global, *address),
                None => return Err(fault!(InvalidPtx, "global `{}` is declared inside a function", variable.name)),
            },
        };
        Ok(Binding::Symbol(space, self.constant(address)))
    }

    pub fn bind(&mut self, name: &'a str, binding: Binding) {
        self.scopes.last_mut().expect("the module's scope is never left").insert(name, binding);
    }

    pub fn source(&mut self, operand: &Operand, ty: Type) -> Result<Register> {
        match operand {
            Operand::Number(number) => Ok(self.constant(number.bits(ty))),
            Operand::Name("WARP_SZ") => Ok(self.constant(32)),
            Operand::Name(name) => match rows::special(name) {
                Some(row) => Ok(Register::narrow(row)),
                None => match self.lookup(name)? {
                    Binding::Register(_, declared) if (declared == Type::Predicate) != (ty == Type::Predicate) => {
                        Err(fault!(InvalidPtx, "`{name}` is {declared:?}, where {ty:?} is expected"))
                    }
                    Binding::Register(register, _) | Binding::Symbol(_, register) => Ok(register),
                    _ => Err(fault!(InvalidPtx, "`{name}` is not a value")),
                },
            },
            _ => Err(fault!(InvalidPtx, "{operand:?} is not a value")),
        }
    }

    pub fn destination(&mut self, operand: &Operand) -> Result<Register> {
        match operand {
            Operand::Name("_") => Ok(Register::DISCARD),
            Operand::Name(name) => match self.lookup(name)? {
                Binding::Register(Register { low, high: rows::ZERO }, _) => Ok(Register { low, high: rows::DISCARD }),
                Binding::Register(register, _) => Ok(register),
                _ => Err(fault!(InvalidPtx, "`{name}` is not a register")),
            },
            _ => Err(fault!(InvalidPtx, "{operand:?} is not a register")),
        }
    }

    pub fn predicate(&mut self, operand: &Operand) -> Result<Predicate> {
        Ok(match operand {
            Operand::Not(name) => Predicate { row: self.source(&Operand::Name(name), Type::Predicate)?.low, flip: !0 },
            _ => Predicate { row: self.source(operand, Type::Predicate)?.low, flip: 0 },
        })
    }
}
