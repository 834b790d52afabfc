//! Hands out one instruction's modifiers and operands, and refuses the instruction if any is left unread.

use super::builder::{Binding, Builder};
use super::registers::{Address, Predicate, Register};
use super::rounding::Rounding;
use super::syntax::{Instruction, Operand, Target};
use super::types::{Space, Type};
use crate::fault::{Fault, Result, ensure, fault};

pub struct Decoder<'a, 'b> {
    pub builder: &'b mut Builder<'a>,
    pub opcode: &'a str,
    modifiers: Vec<&'a str>,
    operands: &'a [Operand<'a>],
}

fn elements<'a>(operand: &'a Operand<'a>, count: usize) -> Result<&'a [Operand<'a>]> {
    let elements = match operand {
        Operand::List(elements) => elements,
        single => std::slice::from_ref(single),
    };
    ensure!(elements.len() == count, InvalidPtx, "{} registers stand where {count} belong", elements.len());
    Ok(elements)
}

impl<'a, 'b> Decoder<'a, 'b> {
    pub fn new(builder: &'b mut Builder<'a>, instruction: &'a Instruction<'a>) -> Self {
        let mut parts = instruction.opcode.split('.');
        let opcode = parts.next().unwrap_or_default();
        Self { builder, opcode, modifiers: parts.collect(), operands: &instruction.operands }
    }

    pub fn finish(self) -> Result {
        ensure!(self.modifiers.is_empty(), InvalidPtx, "unknown modifier `.{}`", self.modifiers.join("."));
        ensure!(self.operands.is_empty(), InvalidPtx, "unknown operand {:?}", self.operands[0]);
        Ok(())
    }

    pub fn unknown(&self) -> Fault {
        let rest: String = self.modifiers.iter().map(|modifier| format!(".{modifier}")).collect();
        fault!(InvalidPtx, "unknown instruction `{}{rest}`", self.opcode)
    }

    pub fn needs_sm_90(&self) -> Result {
        ensure!(self.builder.target().number >= 90, InvalidPtx, "`{}` needs the target sm_90", self.opcode);
        Ok(())
    }

    pub fn needs_sm_90a(&self) -> Result {
        let Target { number, is_specific } = self.builder.target();
        ensure!(number == 90 && is_specific, InvalidPtx, "`{}` needs the target sm_90a", self.opcode);
        Ok(())
    }

    /// Takes the first modifier for which `read` returns a value.
    pub fn take<T>(&mut self, read: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (index, value) = self.modifiers.iter().enumerate().find_map(|(index, name)| Some((index, read(name)?)))?;
        self.modifiers.remove(index);
        Some(value)
    }

    pub fn has(&mut self, modifier: &str) -> bool {
        self.any(&[modifier]).is_some()
    }

    pub fn any(&mut self, choices: &[&str]) -> Option<&'a str> {
        self.take(|name| choices.contains(&name).then_some(name))
    }

    pub fn one(&mut self, choices: &[&str]) -> Result<&'a str> {
        self.any(choices).ok_or_else(|| self.unknown())
    }

    pub fn all(&mut self, modifiers: &[&str]) -> Result {
        modifiers.iter().try_for_each(|modifier| self.one(&[modifier]).map(drop))
    }

    /// Accepts modifiers that change nothing here, such as cache hints.
    pub fn ignore(&mut self, modifiers: &[&str]) {
        self.modifiers.retain(|name| !modifiers.contains(name));
    }

    pub fn ty(&mut self) -> Result<Type> {
        self.take(Type::named).ok_or_else(|| self.unknown())
    }

    pub fn peek_type(&self) -> Option<Type> {
        self.modifiers.iter().find_map(|name| Type::named(name))
    }

    pub fn space(&mut self) -> Space {
        self.take(Space::named).unwrap_or(Space::Generic)
    }

    pub fn rounding(&mut self) -> Option<Rounding> {
        self.take(|name| Some(Rounding::ALL[["rn", "rz", "rm", "rp"].iter().position(|mode| *mode == name)?]))
    }

    pub fn integer_rounding(&mut self) -> Option<Rounding> {
        self.take(|name| Some(Rounding::ALL[["rni", "rzi", "rmi", "rpi"].iter().position(|mode| *mode == name)?]))
    }

    pub fn remaining(&self) -> &'a [Operand<'a>] {
        self.operands
    }

    pub fn operand(&mut self) -> Result<&'a Operand<'a>> {
        self.operands.split_off_first().ok_or_else(|| fault!(InvalidPtx, "an operand is missing"))
    }

    pub fn literal(&mut self) -> Result<u64> {
        match self.operand()? {
            Operand::Number(number) => Ok(number.bits(Type::U64)),
            other => Err(fault!(InvalidPtx, "{other:?} is not a literal")),
        }
    }

    pub fn source(&mut self, ty: Type) -> Result<Register> {
        self.operand().and_then(|operand| self.builder.source(operand, ty))
    }

    pub fn destination(&mut self) -> Result<Register> {
        self.operand().and_then(|operand| self.builder.destination(operand))
    }

    pub fn predicate(&mut self) -> Result<Predicate> {
        self.operand().and_then(|operand| self.builder.predicate(operand))
    }

    /// The usual operands: a destination and `N` sources.
    pub fn operands<const N: usize>(&mut self, ty: Type) -> Result<(Register, [Register; N])> {
        let destination = self.destination()?;
        let mut sources = [Register::DISCARD; N];
        for source in &mut sources {
            *source = self.source(ty)?;
        }
        Ok((destination, sources))
    }

    pub fn sources(&mut self, count: usize, ty: Type) -> Result<Vec<Register>> {
        elements(self.operand()?, count)?.iter().map(|element| self.builder.source(element, ty)).collect()
    }

    pub fn destinations(&mut self, count: usize) -> Result<Vec<Register>> {
        elements(self.operand()?, count)?.iter().map(|element| self.builder.destination(element)).collect()
    }

    /// The operand `a`, or the pair `a|b`.
    pub fn destination_pair(&mut self) -> Result<[Register; 2]> {
        match self.operands.first() {
            Some(Operand::List(_)) => self.destinations(2).map(|pair| [pair[0], pair[1]]),
            _ => Ok([self.destination()?, Register::DISCARD]),
        }
    }

    /// An address at which `len` bytes are accessed.
    pub fn address(&mut self, space: Space, len: usize) -> Result<Address> {
        self.operand().and_then(|operand| self.address_in(operand, space, len))
    }

    /// A tensor map's address, and as many coordinates as a modifier such as `.2d` says.
    pub fn tensor(&mut self) -> Result<(Address, Vec<Register>)> {
        let rank = usize::from(self.one(&["1d", "2d", "3d", "4d", "5d"])?.as_bytes()[0] - b'0');
        let Operand::Tensor(parts) = self.operand()? else { return Err(fault!(InvalidPtx, "a tensor is missing")) };
        let coordinates = elements(&parts[1], rank)?.iter().map(|at| self.builder.source(at, Type::U32));
        let coordinates = coordinates.collect::<Result<_>>()?;
        Ok((self.address_in(&parts[0], Space::Generic, 16)?, coordinates))
    }

    fn address_in(&mut self, operand: &Operand, mut space: Space, len: usize) -> Result<Address> {
        let Operand::Address(base, offset) = operand else {
            return Err(fault!(InvalidPtx, "an address is missing"));
        };
        if let Operand::Name(name) = **base
            && let Binding::Symbol(home, _) = self.builder.lookup(name)?
        {
            space = home;
        }
        if matches!(space, Space::Shared | Space::Cluster | Space::Generic) {
            self.builder.kernel.shared_granule = self.builder.kernel.shared_granule.min(len);
        }
        Ok(Address { space, base: self.builder.source(base, Type::U64)?, offset: *offset })
    }
}
