//! Rewrites a schema's `pattern` that has lookarounds or word boundaries, which llguidance lacks, as patterns that match the
//! same strings. Pydantic writes such a pattern for a `Decimal`, and zod for an email address.

mod automaton;
mod elimination;

use regex_syntax::hir::{Hir, HirKind, Look};

use self::automaton::Dfa;

/// The parser has no lookarounds, so it is given groups whose names begin with these.
const GROUPS: [(&str, &str, Assertion); 4] = [
    ("(?=", "_ahead", Assertion { is_ahead: true, is_negated: false }),
    ("(?!", "_not_ahead", Assertion { is_ahead: true, is_negated: true }),
    ("(?<=", "_behind", Assertion { is_ahead: false, is_negated: false }),
    ("(?<!", "_not_behind", Assertion { is_ahead: false, is_negated: true }),
];

#[derive(Clone, Copy)]
struct Assertion {
    is_ahead: bool,
    is_negated: bool,
}

/// A quick test, which only patterns with anchors in their middle and unknown Unicode classes wrongly pass.
pub(super) fn looks_plain(pattern: &str) -> bool {
    let pattern = llguidance::regex_to_lark(pattern, "dw");
    !pattern.contains(r"\b")
        && !pattern.contains(r"\B")
        && regex_syntax::ast::parse::Parser::new().parse(&pattern).is_ok()
}

/// Patterns that llguidance takes, and that a string matches all of just if it matches `pattern`. `None` if that cannot be
/// parsed, or if they would be too large.
pub(super) fn as_several(pattern: &str) -> Option<Vec<String>> {
    let hir = parse(pattern)?;
    let parts = match hir.kind() {
        _ if is_plain(&hir, true, true) => return Some(vec![pattern.to_owned()]),
        HirKind::Concat(parts) if *parts[0].kind() == HirKind::Look(Look::Start) => &parts[1..],
        _ => return Some(vec![through_dfa(&hir)?]),
    };
    // Each lookahead at the start becomes a pattern of its own, which keeps the automata small.
    let leading = parts.iter().map_while(|part| assertion(part).filter(|(assertion, _)| assertion.is_ahead));
    let leading: Vec<&Hir> =
        leading.zip(parts).map(|((it, inner), part)| if it.is_negated { part } else { inner }).collect();
    let rest = Hir::concat(parts[leading.len()..].to_vec());
    leading.into_iter().chain([&rest]).map(at_start).collect()
}

/// As [`as_several`], where there is room for only one.
pub(super) fn as_one(pattern: &str) -> Option<String> {
    let hir = parse(pattern)?;
    if is_plain(&hir, true, true) { Some(pattern.to_owned()) } else { through_dfa(&hir) }
}

/// A pattern for the strings that begin with a match of `hir`.
fn at_start(hir: &Hir) -> Option<String> {
    let (body, end) = match hir.kind() {
        HirKind::Concat(parts) if *parts[parts.len() - 1].kind() == HirKind::Look(Look::End) => {
            (Hir::concat(parts[..parts.len() - 1].to_vec()), "$")
        }
        _ => (hir.clone(), ""),
    };
    match is_plain(&body, false, false) {
        true => Some(format!("^(?:{body}){end}")),
        false => through_dfa(&Hir::concat(vec![Hir::look(Look::Start), hir.clone()])),
    }
}

fn through_dfa(hir: &Hir) -> Option<String> {
    elimination::regex(&Dfa::reversed(hir)?).map(|regex| format!("^(?:{regex})$"))
}

fn parse(pattern: &str) -> Option<Hir> {
    let pattern = llguidance::regex_to_lark(pattern, "dw");
    let (mut rest, mut marked, mut open_classes) = (&*pattern, String::new(), 0_usize);
    while let Some(first) = rest.chars().next() {
        if let Some((opening, name, _)) =
            GROUPS.iter().find(|(opening, ..)| open_classes == 0 && rest.starts_with(opening))
        {
            marked += &format!("(?P<{name}{}>", marked.len());
            rest = &rest[opening.len()..];
            continue;
        }
        let length = match first {
            '\\' => rest.chars().take(2).map(char::len_utf8).sum(),
            // A bracket that comes first in a class does not end it.
            '[' => ["[^]", "[]"].into_iter().find(|opening| rest.starts_with(opening)).map_or(1, str::len),
            _ => first.len_utf8(),
        };
        open_classes = (open_classes + usize::from(first == '[')).saturating_sub(usize::from(first == ']'));
        marked += &rest[..length];
        rest = &rest[length..];
    }
    regex_syntax::parse(&marked).ok()
}

/// The lookaround that `hir` stands for, and its body.
fn assertion(hir: &Hir) -> Option<(Assertion, &Hir)> {
    let HirKind::Capture(group) = hir.kind() else { return None };
    let name = group.name.as_ref()?.trim_end_matches(|it: char| it.is_ascii_digit());
    GROUPS.iter().find(|(_, known, _)| *known == name).map(|(.., assertion)| (*assertion, &*group.sub))
}

/// Whether it has no lookaround, and anchors only where nothing can come before or after them.
fn is_plain(hir: &Hir, is_first: bool, is_last: bool) -> bool {
    match hir.kind() {
        HirKind::Look(look) => *look == Look::Start && is_first || *look == Look::End && is_last,
        HirKind::Concat(parts) => (parts.iter().enumerate())
            .all(|(at, part)| is_plain(part, is_first && at == 0, is_last && at + 1 == parts.len())),
        HirKind::Repetition(repetition) => is_plain(&repetition.sub, false, false),
        kind => assertion(hir).is_none() && kind.subs().iter().all(|part| is_plain(part, is_first, is_last)),
    }
}
