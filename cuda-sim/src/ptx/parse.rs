//! PTX's grammar. What an instruction means is left to `ops`.

use super::syntax::{Function, Instruction, Operand, Source, Statement, Target, Variable};
use super::tokens::Tokens;
use super::types::{Space, Type};
use crate::fault::{Result, ensure};
use crate::generation::Generation;

pub fn parse(text: &str) -> Result<Source<'_>> {
    let tokens = &mut Tokens::new(text);
    let mut source = Source::default();
    loop {
        match tokens.peek().text {
            "" => return Ok(source),
            ".version" | ".address_size" => {
                tokens.skip();
                tokens.number()?;
            }
            ".target" => {
                tokens.skip();
                source.target = target(tokens.name()?)?;
            }
            ".visible" | ".weak" | ".extern" => tokens.skip(),
            ".entry" | ".func" => source.functions.extend(function(tokens)?),
            _ => {
                source.variables.push(variable(tokens)?);
                tokens.expect(";")?;
            }
        }
    }
}

fn target(name: &str) -> Result<Target> {
    let (is_specific, device) = (name.ends_with('a'), Generation::current().number);
    let number =
        name.trim_end_matches('a').strip_prefix("sm_").and_then(|digits| digits.parse().ok()).unwrap_or(u32::MAX);
    let runs = if is_specific { number == device } else { number <= device };
    ensure!(runs, InvalidPtx, "PTX for {name} does not run on sm_{device}");
    Ok(Target { number, is_specific })
}

/// A definition, or `None` for a prototype.
fn function<'a>(tokens: &mut Tokens<'a>) -> Result<Option<Function<'a>>> {
    let params = |tokens: &mut Tokens<'a>| if tokens.eat("(") { tokens.list(")", variable) } else { Ok(Vec::new()) };
    let mut function = Function { is_entry: tokens.peek().text == ".entry", ..Function::default() };
    tokens.skip();
    function.results = params(tokens)?;
    function.name = tokens.name()?;
    function.params = params(tokens)?;
    while !tokens.eat("{") {
        if tokens.eat(";") {
            return Ok(None);
        } else if tokens.eat(".maxntid") {
            function.max_threads = Some(dimensions(tokens)?.iter().product());
        } else if tokens.eat(".reqntid") {
            function.required_threads = Some(dimensions(tokens)?.iter().product());
        } else if tokens.eat(".reqnctapercluster") {
            function.required_cluster = Some(dimensions(tokens)?);
        } else if tokens.eat(".minnctapersm") || tokens.eat(".maxnreg") {
            tokens.count()?;
        } else if !tokens.eat(".explicitcluster") {
            tokens.expect(".noreturn")?;
        }
    }
    function.body = scope(tokens)?;
    Ok(Some(function))
}

fn dimensions(tokens: &mut Tokens) -> Result<[u32; 3]> {
    let mut dimensions = [tokens.count()? as u32, 1, 1];
    for dimension in &mut dimensions[1..] {
        if tokens.eat(",") {
            *dimension = tokens.count()? as u32;
        }
    }
    Ok(dimensions)
}

fn space(tokens: &mut Tokens) -> Option<Space> {
    tokens.take(|text| Space::named(text.strip_prefix('.')?))
}

fn scalar(tokens: &mut Tokens) -> Result<Type> {
    tokens.take(|text| Type::named(text.strip_prefix('.')?)).ok_or_else(|| tokens.unexpected())
}

fn alignment(tokens: &mut Tokens) -> Result<Option<usize>> {
    tokens.eat(".align").then(|| tokens.count()).transpose()
}

fn variable<'a>(tokens: &mut Tokens<'a>) -> Result<Variable<'a>> {
    let home = space(tokens).ok_or_else(|| tokens.unexpected())?;
    let stated_alignment = alignment(tokens)?;
    let ty = scalar(tokens)?;
    if tokens.eat(".ptr") {
        // These describe what the pointer points at, which every access checks anyway.
        space(tokens);
        alignment(tokens)?;
    }
    let name = tokens.name()?;
    let mut bytes = ty.bytes();
    while tokens.eat("[") {
        bytes *= tokens.list("]", Tokens::count)?.first().unwrap_or(&0);
    }
    let values = match tokens.eat("=") {
        true if tokens.eat("{") => tokens.list("}", Tokens::number)?,
        true => vec![tokens.number()?],
        false => Vec::new(),
    };
    let initial: Vec<u8> =
        values.iter().flat_map(|value| value.bits(ty).to_le_bytes().into_iter().take(ty.bytes())).collect();
    ensure!(initial.len() <= bytes, InvalidPtx, "{name} has more values than room");
    Ok(Variable { name, space: home, alignment: stated_alignment.unwrap_or(ty.bytes()), bytes, initial })
}

/// The statements up to and including the closing brace.
fn scope<'a>(tokens: &mut Tokens<'a>) -> Result<Vec<Statement<'a>>> {
    let mut statements = Vec::new();
    while !tokens.eat("}") {
        let first = tokens.peek().text;
        if tokens.eat("{") {
            statements.push(Statement::Scope(scope(tokens)?));
        } else if tokens.eat(".pragma") {
            tokens.list(";", |tokens| tokens.take(Some).ok_or_else(|| tokens.unexpected()))?;
        } else if tokens.eat(".reg") {
            statements.push(Statement::Registers(scalar(tokens)?, tokens.list(";", registers)?.concat()));
        } else if let Some(ty) = tokens.take(|text| Type::named(text.strip_prefix(".reg.")?)) {
            statements.push(Statement::Registers(ty, tokens.list(";", registers)?.concat()));
        } else if first.starts_with('.') {
            statements.push(Statement::Variable(variable(tokens)?));
            tokens.expect(";")?;
        } else if !tokens.eat(";") {
            statements.push(label_or_instruction(tokens)?);
        }
    }
    Ok(statements)
}

fn registers(tokens: &mut Tokens) -> Result<Vec<String>> {
    let name = tokens.name()?;
    if !tokens.eat("<") {
        return Ok(vec![name.to_owned()]);
    }
    let count = tokens.count()?;
    tokens.expect(">")?;
    Ok((0..count).map(|index| format!("{name}{index}")).collect())
}

fn label_or_instruction<'a>(tokens: &mut Tokens<'a>) -> Result<Statement<'a>> {
    let start = tokens.peek();
    let guard = tokens.eat("@").then(|| operand(tokens)).transpose()?;
    let name = tokens.name()?;
    if tokens.eat(":") {
        let is_table = tokens.eat(".branchtargets");
        return Ok(if is_table {
            Statement::Targets(name, tokens.list(";", Tokens::name)?)
        } else {
            Statement::Label(name)
        });
    }
    let operands = tokens.list(";", operand)?;
    let text = tokens.text[start.offset..].split(';').next().unwrap_or_default();
    Ok(Statement::Instruction(Instruction { guard, opcode: name, operands, line: start.line, text }))
}

fn operand<'a>(tokens: &mut Tokens<'a>) -> Result<Operand<'a>> {
    Ok(if tokens.eat("{") {
        Operand::List(tokens.list("}", operand)?)
    } else if tokens.eat("(") {
        Operand::List(tokens.list(")", operand)?)
    } else if tokens.eat("!") {
        Operand::Not(tokens.name()?)
    } else if tokens.eat("[") {
        let base = operand(tokens)?;
        let offset = if tokens.eat("+") { tokens.number()?.bits(Type::U64) } else { 0 };
        let address = Operand::Address(Box::new(base), offset);
        let whole = if tokens.eat(",") { Operand::Tensor(Box::new([address, operand(tokens)?])) } else { address };
        tokens.expect("]")?;
        whole
    } else if tokens.peek().text.starts_with(|first: char| first == '-' || first.is_ascii_digit()) {
        Operand::Number(tokens.number()?)
    } else {
        let name = Operand::Name(tokens.name()?);
        if tokens.eat("|") { Operand::List(vec![name, operand(tokens)?]) } else { name }
    })
}
