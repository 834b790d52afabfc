//! Splits PTX text into words and punctuation.

use super::syntax::Number;
use crate::fault::{Fault, Result, fault};

#[derive(Clone, Copy, Default)]
pub struct Token<'a> {
    /// Empty at the end of the input.
    pub text: &'a str,
    pub line: usize,
    pub offset: usize,
}

pub struct Tokens<'a> {
    pub text: &'a str,
    /// The remaining tokens, in reverse order.
    remaining: Vec<Token<'a>>,
}

fn word_len(text: &[u8]) -> usize {
    let mut len = 0;
    loop {
        match text[len..] {
            [b':', b':', ..] => len += 2,
            [byte, ..] if byte.is_ascii_alphanumeric() || b"_$%.".contains(&byte) => len += 1,
            _ => return len,
        }
    }
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Self {
        let (mut remaining, mut offset, mut line) = (Vec::new(), 0, 1);
        while let Some(first) = text[offset..].chars().next() {
            let rest = &text[offset..];
            let through = |end: &str| rest[1..].find(end).map_or(rest.len(), |at| 1 + at + end.len());
            let word = &rest[..word_len(rest.as_bytes()).max(first.len_utf8())];
            let (len, kept) = match word {
                "/" if rest.starts_with("/*") => (through("*/"), false),
                "/" if rest.starts_with("//") => (through("\n"), false),
                // Debug directives end with their line, not with a semicolon.
                ".loc" | ".file" => (through("\n"), false),
                ".section" => (through("}"), false),
                "\"" => (through("\""), true),
                _ => (word.len(), !first.is_whitespace()),
            };
            if kept {
                remaining.push(Token { text: &rest[..len], line, offset });
            }
            line += rest[..len].bytes().filter(|byte| *byte == b'\n').count();
            offset += len;
        }
        remaining.reverse();
        Self { text, remaining }
    }

    pub fn peek(&self) -> Token<'a> {
        self.remaining.last().copied().unwrap_or_default()
    }

    pub fn skip(&mut self) {
        self.remaining.pop();
    }

    pub fn eat(&mut self, text: &str) -> bool {
        self.remaining.pop_if(|token| token.text == text).is_some()
    }

    /// Takes the next token if `read` returns a value for it.
    pub fn take<T>(&mut self, read: impl FnOnce(&'a str) -> Option<T>) -> Option<T> {
        read(self.remaining.last()?.text).inspect(|_| self.skip())
    }

    pub fn unexpected(&self) -> Fault {
        match self.remaining.last() {
            Some(token) => fault!(InvalidPtx, "line {}: `{}` is not understood here", token.line, token.text),
            None => fault!(InvalidPtx, "the PTX ends too soon"),
        }
    }

    pub fn expect(&mut self, text: &str) -> Result {
        if self.eat(text) { Ok(()) } else { Err(self.unexpected()) }
    }

    pub fn name(&mut self) -> Result<&'a str> {
        let starts_name = |first: char| first.is_ascii_alphabetic() || "_$%".contains(first);
        self.take(|text| text.starts_with(starts_name).then_some(text)).ok_or_else(|| self.unexpected())
    }

    pub fn number(&mut self) -> Result<Number> {
        let negative = self.eat("-");
        let number = self.take(Number::parse).ok_or_else(|| self.unexpected())?;
        Ok(if negative { number.negated() } else { number })
    }

    pub fn count(&mut self) -> Result<usize> {
        self.take(|text| text.parse().ok()).ok_or_else(|| self.unexpected())
    }

    /// Items separated by commas, up to and including `end`.
    pub fn list<T>(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }
}
