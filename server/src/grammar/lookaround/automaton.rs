//! Makes a DFA of a pattern with lookarounds.
//!
//! The DFA reads a string from its end. Its state is the set of NFA nodes from which the rest of the string matches, so a
//! lookahead is only a question about that same set.

use std::collections::{BTreeSet, HashMap};

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};

use super::assertion;

const MAX_NODES: usize = 1024;
const MAX_STATES: usize = 256;
/// The limit on visits to nodes, which is some milliseconds.
const MAX_WORK: usize = 2_000_000;

/// Each number but a lookahead's first is the node that comes next.
enum Node {
    /// The pattern has matched, whatever follows.
    Match,
    Char(ClassUnicode, usize),
    Fork(Vec<usize>),
    Look(Look, usize),
    Ahead {
        body: usize,
        is_negated: bool,
        next: usize,
    },
    Behind {
        class: ClassUnicode,
        is_negated: bool,
        next: usize,
    },
}

const MATCH: usize = 0;

struct Nfa {
    nodes: Vec<Node>,
    work: usize,
}

/// What is known of the end of a string.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Suffix {
    /// The `Char` nodes from which it matches.
    matching: BTreeSet<usize>,
    /// `None` if it is empty.
    begins_with_word: Option<bool>,
}

/// State 0 is the start.
pub(super) struct Dfa {
    /// Characters that the pattern does not tell apart.
    pub classes: Vec<ClassUnicode>,
    /// For each state, the state after each class.
    pub next: Vec<Vec<usize>>,
    pub is_final: Vec<bool>,
}

impl Dfa {
    /// The smallest DFA of the reversed strings in which `hir` matches somewhere.
    pub fn reversed(hir: &Hir) -> Option<Self> {
        let mut nfa = Nfa { nodes: vec![Node::Match], work: 0 };
        let pattern = nfa.compile(hir, MATCH)?;
        let start = nfa.repeat(&Hir::dot(regex_syntax::hir::Dot::AnyChar), pattern)?;
        let mut dfa = Self { classes: nfa.classes()?, next: Vec::new(), is_final: Vec::new() };
        let (mut states, mut numbers) = (vec![Suffix::default()], HashMap::from([(Suffix::default(), 0)]));
        while let Some(suffix) = states.get(dfa.next.len()).cloned() {
            let mut row = Vec::new();
            for class in &dfa.classes {
                let longer = nfa.prepend(class.ranges()[0].start(), &suffix)?;
                row.push(*numbers.entry(longer).or_insert_with_key(|longer| {
                    states.push(longer.clone());
                    states.len() - 1
                }));
            }
            if states.len() > MAX_STATES {
                return None;
            }
            dfa.next.push(row);
            dfa.is_final.push(nfa.matches(start, None, &suffix)?);
        }
        Some(dfa.minimized())
    }

    /// Moore's algorithm: splits groups of states until no class tells the members of one apart.
    fn minimized(self) -> Self {
        let mut groups = vec![0; self.next.len()];
        loop {
            let (mut numbers, mut next, mut is_final) = (HashMap::new(), Vec::new(), Vec::new());
            let mut group = |(row, ends): (&Vec<usize>, &bool)| {
                let row: Vec<usize> = row.iter().map(|&state| groups[state]).collect();
                *numbers.entry((row.clone(), *ends)).or_insert_with(|| {
                    next.push(row);
                    is_final.push(*ends);
                    next.len() - 1
                })
            };
            let finer: Vec<usize> = self.next.iter().zip(&self.is_final).map(&mut group).collect();
            if finer == groups {
                return Self { classes: self.classes, next, is_final };
            }
            groups = finer;
        }
    }
}

impl Nfa {
    fn spend(&mut self, work: usize) -> Option<()> {
        self.work += work;
        (self.work <= MAX_WORK && self.nodes.len() <= MAX_NODES).then_some(())
    }

    fn add(&mut self, node: Node) -> Option<usize> {
        self.nodes.push(node);
        self.spend(1).map(|()| self.nodes.len() - 1)
    }

    /// The node from which `hir` matches and is followed by `next`.
    fn compile(&mut self, hir: &Hir, next: usize) -> Option<usize> {
        self.spend(1)?;
        if let Some((assertion, body)) = assertion(hir) {
            let is_negated = assertion.is_negated;
            let node = match assertion.is_ahead {
                true => Node::Ahead { body: self.compile(body, MATCH)?, is_negated, next },
                false => Node::Behind { class: one_character(body)?, is_negated, next },
            };
            return self.add(node);
        }
        match hir.kind() {
            HirKind::Empty => Some(next),
            HirKind::Literal(literal) => (str::from_utf8(&literal.0).ok()?.chars().rev())
                .try_fold(next, |next, character| self.add(Node::Char(class_of(&[(character, character)]), next))),
            HirKind::Class(_) => self.add(Node::Char(one_character(hir)?, next)),
            HirKind::Look(look) => self.add(Node::Look(*look, next)),
            HirKind::Capture(group) => self.compile(&group.sub, next),
            HirKind::Concat(parts) => parts.iter().rev().try_fold(next, |next, part| self.compile(part, next)),
            HirKind::Alternation(parts) => {
                let starts = parts.iter().map(|part| self.compile(part, next)).collect::<Option<_>>()?;
                self.add(Node::Fork(starts))
            }
            HirKind::Repetition(repetition) => {
                let optional = match repetition.max {
                    None => self.repeat(&repetition.sub, next)?,
                    Some(max) => (repetition.min..max).try_fold(next, |rest, _| {
                        let once = self.compile(&repetition.sub, rest)?;
                        self.add(Node::Fork(vec![once, next]))
                    })?,
                };
                (0..repetition.min).try_fold(optional, |rest, _| self.compile(&repetition.sub, rest))
            }
        }
    }

    fn repeat(&mut self, hir: &Hir, next: usize) -> Option<usize> {
        let fork = self.add(Node::Match)?;
        self.nodes[fork] = Node::Fork(vec![self.compile(hir, fork)?, next]);
        Some(fork)
    }

    /// Divides all characters into classes that each node takes whole or not at all.
    fn classes(&mut self) -> Option<Vec<ClassUnicode>> {
        let mut classes = vec![class_of(&[('\0', char::MAX)])];
        for node in 0..=self.nodes.len() {
            let by = match self.nodes.get(node) {
                Some(Node::Char(class, _) | Node::Behind { class, .. }) => class.clone(),
                Some(_) => continue,
                None => class_of(&[('0', '9'), ('A', 'Z'), ('_', '_'), ('a', 'z')]),
            };
            self.spend(classes.iter().map(|class| class.ranges().len() + by.ranges().len()).sum())?;
            let split = |mut inside: ClassUnicode| {
                let mut outside = inside.clone();
                inside.intersect(&by);
                outside.difference(&by);
                [inside, outside]
            };
            classes = classes.into_iter().flat_map(split).filter(|class| !class.ranges().is_empty()).collect();
        }
        Some(classes)
    }

    fn prepend(&mut self, character: char, suffix: &Suffix) -> Option<Suffix> {
        let mut matching = BTreeSet::new();
        self.spend(self.nodes.len())?;
        for node in 0..self.nodes.len() {
            if let Node::Char(class, next) = &self.nodes[node]
                && contains(class, character)
                && self.matches(*next, Some(character), suffix)?
            {
                matching.insert(node);
            }
        }
        Some(Suffix { matching, begins_with_word: Some(is_word(character)) })
    }

    /// Whether `suffix` matches from the node `start`, if the character `before` precedes it.
    fn matches(&mut self, start: usize, before: Option<char>, suffix: &Suffix) -> Option<bool> {
        let is_boundary = before.is_some_and(is_word) != (suffix.begins_with_word == Some(true));
        let (mut waiting, mut seen) = (vec![start], BTreeSet::new());
        while let Some(node) = waiting.pop() {
            self.spend(1)?;
            let (holds, next) = match self.nodes[node] {
                _ if !seen.insert(node) => continue,
                Node::Char(..) if !suffix.matching.contains(&node) => continue,
                Node::Match | Node::Char(..) => return Some(true),
                Node::Fork(ref starts) => {
                    waiting.extend(starts);
                    continue;
                }
                Node::Look(Look::Start, next) => (before.is_none(), next),
                Node::Look(Look::End, next) => (suffix.begins_with_word.is_none(), next),
                Node::Look(Look::WordAscii | Look::WordUnicode, next) => (is_boundary, next),
                Node::Look(Look::WordAsciiNegate | Look::WordUnicodeNegate, next) => (!is_boundary, next),
                Node::Look(..) => return None,
                Node::Ahead { body, is_negated, next } => (self.matches(body, before, suffix)? != is_negated, next),
                Node::Behind { ref class, is_negated, next } => {
                    (before.is_some_and(|before| contains(class, before)) != is_negated, next)
                }
            };
            waiting.extend(holds.then_some(next));
        }
        Some(false)
    }
}

/// As in JavaScript, whose regexes JSON Schema uses.
fn is_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

fn class_of(ranges: &[(char, char)]) -> ClassUnicode {
    ClassUnicode::new(ranges.iter().map(|&(first, last)| ClassUnicodeRange::new(first, last)))
}

fn contains(class: &ClassUnicode, character: char) -> bool {
    let ranges = class.ranges();
    ranges.get(ranges.partition_point(|range| range.end() < character)).is_some_and(|range| range.start() <= character)
}

fn one_character(hir: &Hir) -> Option<ClassUnicode> {
    match hir.kind() {
        HirKind::Class(Class::Unicode(class)) => Some(class.clone()),
        HirKind::Class(Class::Bytes(class)) => class.to_unicode_class(),
        HirKind::Literal(literal) => str::from_utf8(&literal.0).ok()?.parse().ok().map(|it| class_of(&[(it, it)])),
        _ => None,
    }
}
