//! Writes a DFA as a regex, by taking out one state after another.

use std::collections::BTreeMap;

use regex_syntax::hir::ClassUnicode;

use super::automaton::Dfa;

/// The limit on the text of all edges together.
const MAX_BYTES: usize = 32 << 10;

/// A regex for the reverses of the strings that `dfa` takes. `None` if there are none, or if it would be too large.
pub(super) fn regex(dfa: &Dfa) -> Option<String> {
    let (first, last) = (dfa.next.len(), dfa.next.len() + 1);
    let mut classes = BTreeMap::<_, ClassUnicode>::new();
    for (state, row) in dfa.next.iter().enumerate() {
        for (class, &next) in dfa.classes.iter().zip(row) {
            classes.entry((next, state)).or_insert_with(ClassUnicode::empty).union(class);
        }
    }
    // The regex that leads from one state to another. Every edge of the DFA is turned round.
    let mut edges: BTreeMap<(usize, usize), String> =
        classes.iter().map(|(ends, class)| (*ends, spell(class))).collect();
    edges.extend((0..first).filter(|&state| dfa.is_final[state]).map(|state| ((first, state), String::new())));
    edges.insert((0, last), String::new());

    let mut left: Vec<usize> = (0..first).collect();
    while !left.is_empty() {
        let state = left.swap_remove(cheapest(&edges, &left, last + 1));
        let repeated = edges.remove(&(state, state)).map(|regex| format!("(?:{regex})*")).unwrap_or_default();
        let into: Vec<_> = edges.extract_if(.., |&(_, to), _| to == state).collect();
        let out: Vec<_> = edges.extract_if(.., |&(from, _), _| from == state).collect();
        let mut bytes: usize = edges.values().map(String::len).sum();
        for (((from, _), before), ((_, to), after)) in
            into.iter().flat_map(|into| out.iter().map(move |out| (into, out)))
        {
            let path = [&**before, &repeated, after].concat();
            bytes += path.len();
            if bytes > MAX_BYTES {
                return None;
            }
            edges.entry((*from, *to)).and_modify(|other| *other = format!("(?:{other}|{path})")).or_insert(path);
        }
    }
    edges.remove(&(first, last))
}

/// The index of the state among `left` whose removal copies the least text.
fn cheapest(edges: &BTreeMap<(usize, usize), String>, left: &[usize], states: usize) -> usize {
    // The number of edges into each state and their bytes, and the same for those out of it.
    let (mut into, mut out) = (vec![(0, 0); states], vec![(0, 0); states]);
    for (&(from, to), regex) in edges.iter().filter(|((from, to), _)| from != to) {
        for (count, bytes) in [&mut into[to], &mut out[from]] {
            (*count, *bytes) = (*count + 1, *bytes + regex.len());
        }
    }
    let cost = |&at: &usize| {
        let ((ins, in_bytes), (outs, out_bytes)): ((usize, usize), (usize, usize)) = (into[left[at]], out[left[at]]);
        let repeated = edges.get(&(left[at], left[at])).map_or(0, String::len);
        in_bytes * outs.saturating_sub(1)
            + out_bytes * ins.saturating_sub(1)
            + repeated * (ins * outs).saturating_sub(1)
    };
    (0..left.len()).min_by_key(cost).expect("a state is left")
}

fn spell(class: &ClassUnicode) -> String {
    let one =
        |it: char| if it.is_ascii_alphanumeric() { it.to_string() } else { format!("\\x{{{:x}}}", u32::from(it)) };
    let ranges = class.iter().map(|range| match range.start() == range.end() {
        true => one(range.start()),
        false => format!("{}-{}", one(range.start()), one(range.end())),
    });
    format!("[{}]", ranges.collect::<String>())
}
