//! A parsed PTX module, which borrows its names from the text.

use super::types::{Format, Space, Type};

#[derive(Default)]
pub struct Source<'a> {
    pub target: Target,
    pub variables: Vec<Variable<'a>>,
    pub functions: Vec<Function<'a>>,
}

/// The number in a target such as `sm_90a`.
#[derive(Clone, Copy, Default)]
pub struct Target {
    pub number: u32,
    /// Whether the target ends in `a`, which allows instructions that no other generation runs.
    pub is_specific: bool,
}

pub struct Variable<'a> {
    pub name: &'a str,
    pub space: Space,
    pub alignment: usize,
    /// Zero for `extern __shared__`, whose size the launch gives.
    pub bytes: usize,
    pub initial: Vec<u8>,
}

#[derive(Default)]
pub struct Function<'a> {
    pub name: &'a str,
    pub is_entry: bool,
    pub results: Vec<Variable<'a>>,
    pub params: Vec<Variable<'a>>,
    pub max_threads: Option<u32>,
    pub required_threads: Option<u32>,
    pub required_cluster: Option<[u32; 3]>,
    pub body: Vec<Statement<'a>>,
}

pub enum Statement<'a> {
    Scope(Vec<Statement<'a>>),
    Label(&'a str),
    /// The labels of a `brx.idx`.
    Targets(&'a str, Vec<&'a str>),
    Registers(Type, Vec<String>),
    Variable(Variable<'a>),
    Instruction(Instruction<'a>),
}

pub struct Instruction<'a> {
    pub guard: Option<Operand<'a>>,
    /// With its modifiers, as in `ld.global.f32`.
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
    pub line: usize,
    pub text: &'a str,
}

#[derive(Debug)]
pub enum Operand<'a> {
    Name(&'a str),
    Not(&'a str),
    Number(Number),
    /// `{a, b}`, `(a, b)` or `a|b`.
    List(Vec<Operand<'a>>),
    Address(Box<Operand<'a>>, u64),
    /// `[map, {x, y}]`: a tensor map's address, and coordinates.
    Tensor(Box<[Operand<'a>; 2]>),
}

#[derive(Clone, Copy, Debug)]
pub enum Number {
    Integer(u64),
    Single(u32),
    Double(f64),
}

impl Number {
    pub fn parse(word: &str) -> Option<Self> {
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let word = word.strip_suffix('U').unwrap_or(word);
        Some(match word.split_at_checked(2) {
            Some(("0f" | "0F", digits)) => Self::Single(hex(digits)? as u32),
            Some(("0d" | "0D", digits)) => Self::Double(f64::from_bits(hex(digits)?)),
            Some(("0x" | "0X", digits)) => Self::Integer(hex(digits)?),
            _ if word.contains('.') => Self::Double(word.parse().ok()?),
            _ => Self::Integer(u64::from_str_radix(word, if word.starts_with('0') { 8 } else { 10 }).ok()?),
        })
    }

    pub fn negated(self) -> Self {
        match self {
            Self::Integer(value) => Self::Integer(value.wrapping_neg()),
            Self::Single(bits) => Self::Single(bits ^ (1 << 31)),
            Self::Double(value) => Self::Double(-value),
        }
    }

    pub fn bits(self, ty: Type) -> u64 {
        match (self, ty) {
            (Self::Integer(value), Type::Predicate) => u64::from(value != 0).wrapping_neg(),
            (Self::Integer(value), _) => value,
            (Self::Single(bits), Type::Float(Format::F64)) => f64::from(f32::from_bits(bits)).to_bits(),
            (Self::Single(bits), _) => bits.into(),
            (Self::Double(value), Type::F32) => (value as f32).to_bits().into(),
            (Self::Double(value), _) => value.to_bits(),
        }
    }
}
