//! Compiles a parsed entry into a kernel: each instruction becomes a step, and calls are inlined.

use std::collections::HashMap;

use super::builder::{Binding, Builder};
use super::decoder::Decoder;
use super::kernel::{Action, Kernel, Step};
use super::ops;
use super::registers::{Register, rows};
use super::syntax::{Function, Instruction, Operand, Source, Statement};
use super::types::Space;
use crate::fault::{Result, ensure, fault};

const MAX_CALL_DEPTH: usize = 16;

pub fn compile(source: &Source, globals: &HashMap<String, (u64, usize)>, entry: &Function) -> Result<Kernel> {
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
}
