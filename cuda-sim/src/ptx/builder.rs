//! Turns a parsed entry into a kernel: names become rows, offsets and steps, and calls are inlined.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Mutex;

use super::decoder::Decoder;
use super::ops;
use super::syntax::{Function, Instruction, Operand, Source, Statement, Target, Variable};
use super::types::{Space, Type};
use super::warp::{Action, Predicate, Register, Step, Warp, rows};
use crate::fault::{Result, ensure, fault};

/// Unowned bytes after each shared variable, so that an overrun does not land in the next.
const SHARED_GAP: usize = 128;
const MAX_CALL_DEPTH: usize = 16;

#[derive(Default)]
pub struct Kernel {
    pub name: String,
    /// Where each parameter lies in the parameter space.
    pub params: Vec<Range<usize>>,
    pub max_threads: Option<u32>,
    pub required_threads: Option<u32>,
    pub required_cluster: Option<[u32; 3]>,
    pub local_bytes: usize,
    pub(super) dynamic_shared_alignment: usize,
    pub(super) shared_variables: Vec<Range<usize>>,
    /// The narrowest access that can reach shared memory, and so the unit in which races are tracked.
    pub(super) shared_granule: usize,
    pub(super) steps: Vec<Step>,
    /// Each step's line and text.
    pub(super) origins: Vec<String>,
    /// The step at each label.
    pub(super) labels: Vec<usize>,
    pub(super) row_count: u32,
    /// The row that holds each constant.
    pub(super) constants: HashMap<u32, u32>,
    /// The rows that a `wgmma` writes, and those that they may be moved to.
    pub(super) accumulators: BTreeSet<u32>,
    /// Register files, kept between launches because they are large.
    pub(super) warps: Mutex<Vec<Warp>>,
}

impl Kernel {
    pub fn static_shared_bytes(&self) -> usize {
        self.shared_variables.iter().map(Range::len).sum()
    }

    pub(super) fn next_shared_offset(&self, alignment: usize) -> usize {
        self.shared_variables.last().map_or(0, |last| (last.end + SHARED_GAP).next_multiple_of(alignment))
    }
}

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
    source: &'a Source<'a>,
    globals: &'a HashMap<String, (u64, usize)>,
    /// Innermost last. The first holds the module's variables that this kernel has used.
    scopes: Vec<HashMap<&'a str, Binding>>,
    /// Where `ret` goes in each call being inlined.
    pub returns: Vec<usize>,
    /// The rows that each `mov` goes from and to.
    pub moves: Vec<[u32; 2]>,
}

pub fn build(source: &Source, globals: &HashMap<String, (u64, usize)>, entry: &Function) -> Result<Kernel> {
    let kernel = Kernel {
        name: entry.name.to_owned(),
        max_threads: entry.max_threads,
        required_threads: entry.required_threads,
        required_cluster: entry.required_cluster,
        dynamic_shared_alignment: 128,
        shared_granule: 16,
        row_count: rows::FIRST_FREE,
        constants: HashMap::from([(0, rows::ZERO)]),
        ..Kernel::default()
    };
    let mut builder =
        Builder { kernel, source, globals, scopes: vec![HashMap::new()], returns: Vec::new(), moves: Vec::new() };
    let mut params = HashMap::new();
    for param in &entry.params {
        let start = builder.kernel.params.last().map_or(0, |last| last.end.next_multiple_of(param.alignment));
        builder.kernel.params.push(start..start + param.bytes);
        params.insert(param.name, Binding::Symbol(Space::Param, builder.constant(start as u64)));
    }
    builder.scope(&entry.body, params).map_err(|fault| fault.within(entry.name))?;
    builder.kernel.steps.push(Step { guard: None, action: Action::Exit });
    builder.kernel.origins.push("the kernel's end".to_owned());
    builder.follow_accumulators();
    Ok(builder.kernel)
}

impl<'a> Builder<'a> {
    pub fn target(&self) -> Target {
        self.source.target
    }

    fn follow_accumulators(&mut self) {
        let (accumulators, mut known) = (&mut self.kernel.accumulators, 0);
        while known < accumulators.len() {
            known = accumulators.len();
            for [from, to] in &self.moves {
                if accumulators.contains(from) {
                    accumulators.insert(*to);
                }
            }
        }
    }

    fn row(&mut self) -> u32 {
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

    fn new_label(&mut self) -> usize {
        self.kernel.labels.push(0);
        self.kernel.labels.len() - 1
    }

    fn place(&mut self, variable: &Variable) -> Result<Binding> {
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

    fn bind(&mut self, name: &'a str, binding: Binding) {
        self.scopes.last_mut().expect("the module's scope is never left").insert(name, binding);
    }

    /// Labels may be used before they appear, so a scope's are declared on entry.
    fn declare_labels(&mut self, statements: &'a [Statement<'a>]) -> Result {
        for statement in statements {
            if let Statement::Label(name) = statement {
                let label = self.new_label();
                self.bind(name, Binding::Label(label));
            }
        }
        for statement in statements {
            if let Statement::Targets(name, targets) = statement {
                let labels = targets.iter().map(|target| self.label(target)).collect::<Result<_>>()?;
                self.bind(name, Binding::Targets(labels));
            }
        }
        Ok(())
    }

    fn scope(&mut self, statements: &'a [Statement<'a>], params: HashMap<&'a str, Binding>) -> Result {
        self.scopes.push(params);
        self.declare_labels(statements)?;
        for statement in statements {
            match statement {
                Statement::Scope(inner) => self.scope(inner, HashMap::new())?,
                Statement::Label(name) => {
                    let label = self.label(name)?;
                    self.kernel.labels[label] = self.kernel.steps.len();
                }
                Statement::Targets(..) => {}
                Statement::Registers(ty, names) => {
                    for name in names {
                        let register =
                            Register { low: self.row(), high: if ty.bits() == 64 { self.row() } else { rows::ZERO } };
                        self.bind(name, Binding::Register(register, *ty));
                    }
                }
                Statement::Variable(variable) => {
                    let binding = self.place(variable)?;
                    self.bind(variable.name, binding);
                }
                Statement::Instruction(instruction) => self.instruction(instruction)?,
            }
        }
        self.scopes.pop();
        Ok(())
    }

    fn instruction(&mut self, instruction: &'a Instruction<'a>) -> Result {
        let words: Vec<_> = instruction.text.split_whitespace().collect();
        let origin = format!("line {} `{}`", instruction.line, words.join(" "));
        let step = match instruction.opcode {
            "call" | "call.uni" if instruction.guard.is_none() => {
                return self.inline(&instruction.operands).map_err(|fault| fault.within(&origin));
            }
            _ => self.step(instruction).map_err(|fault| fault.within(&origin))?,
        };
        self.kernel.steps.push(step);
        self.kernel.origins.push(origin);
        Ok(())
    }

    fn step(&mut self, instruction: &'a Instruction<'a>) -> Result<Step> {
        let guard = instruction.guard.as_ref().map(|guard| self.predicate(guard)).transpose()?;
        let mut decoder = Decoder::new(self, instruction);
        let action = ops::decode(&mut decoder)?;
        decoder.finish()?;
        Ok(Step { guard, action })
    }

    fn inline(&mut self, operands: &[Operand]) -> Result {
        use Operand::{List, Name};
        let (results, name, arguments): (&[_], _, &[_]) = match operands {
            [List(results), Name(name), List(arguments)] => (results, name, arguments),
            [Name(name), List(arguments)] => (&[], name, arguments),
            [Name(name)] => (&[], name, &[]),
            _ => return Err(fault!(InvalidPtx, "only direct calls are supported")),
        };
        let callee = self.source.functions.iter().find(|function| function.name == *name);
        let callee = callee.ok_or_else(|| fault!(InvalidPtx, "`{name}` is not defined in this module"))?;
        ensure!(self.returns.len() < MAX_CALL_DEPTH, InvalidPtx, "recursion is not supported");
        let mut params = HashMap::new();
        for (formal, actual) in callee.results.iter().zip(results).chain(callee.params.iter().zip(arguments)) {
            let Name(actual) = actual else { return Err(fault!(InvalidPtx, "an argument must be a `.param`")) };
            params.insert(formal.name, self.lookup(actual)?);
        }
        let end = self.new_label();
        self.returns.push(end);
        self.scope(&callee.body, params)?;
        self.returns.pop();
        self.kernel.labels[end] = self.kernel.steps.len();
        Ok(())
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
