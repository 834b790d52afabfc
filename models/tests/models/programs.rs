//! Every family's program is well formed for every rank, and the ranks have the whole model between them.

use std::collections::{BTreeMap, BTreeSet};

use baton_program::{Op, Program, Split, SplitError};

use crate::{architecture, config_in, tiny_models};

/// For each tensor, the rows that any of `programs` loads.
fn rows_loaded(programs: &[Program]) -> BTreeMap<&str, BTreeSet<usize>> {
    let mut rows = BTreeMap::<_, BTreeSet<_>>::new();
    for program in programs {
        let matrices = program.matrices.iter().flat_map(|spec| &spec.parts);
        for part in matrices.chain(program.vectors.iter().flat_map(|spec| &spec.parts)) {
            rows.entry(&*part.name).or_default().extend(part.own.clone());
        }
    }
    rows
}

#[test]
fn under_any_split_each_rank_passes_its_check_and_every_weight_has_a_rank() {
    for folder in tiny_models() {
        let architecture = architecture(&config_in(&folder)).unwrap();
        let whole = [architecture.whole().clone()];
        for (tp, pp) in (1..=4).flat_map(|tp| (1..=architecture.config().layers).map(move |pp| (tp, pp))) {
            if let Err(SplitError::SharedKv { most: 2.., .. }) = architecture.check_split(Split { tp, pp, rank: 0 }) {
                continue;
            }
            let ranks = Vec::from_iter((0..tp * pp).map(|rank| architecture.program(Split { tp, pp, rank }).unwrap()));
            assert_eq!(rows_loaded(&ranks), rows_loaded(&whole), "{folder:?}, TP {tp}, PP {pp}");
            for program in &ranks {
                assert_eq!(program.check(), Ok(()), "{folder:?}, {:?}", program.split);
                let retentions = |program: &Program| Vec::from_iter(program.caches.iter().map(|group| group.retention));
                assert_eq!(retentions(program), retentions(&whole[0]));
                assert_eq!(program.ops.iter().any(|op| matches!(op, Op::Gather(_))), tp > 1);
            }
        }
    }
}

#[test]
fn a_program_that_lacks_any_one_gather_fails_its_check() {
    let architecture = architecture(&config_in(&crate::fixture("tiny-qwen3"))).unwrap();
    let program = architecture.program(Split { tp: 2, pp: 1, rank: 0 }).unwrap();
    let gathers = Vec::from_iter((0..program.ops.len()).filter(|&at| matches!(program.ops[at], Op::Gather(_))));
    assert!(!gathers.is_empty());
    for at in gathers {
        let mut program = program.clone();
        program.ops.remove(at);
        assert!(program.check().unwrap_err().to_string().contains("not gathered"));
    }
}

#[test]
fn a_split_that_leaves_a_rank_nothing_is_refused() {
    let architecture = architecture(&config_in(&crate::fixture("tiny-qwen3"))).unwrap();
    let refusal = |tp, pp| architecture.program(Split { tp, pp, rank: 0 }).unwrap_err().to_string();
    assert!(refusal(1, 3).contains("2 layers") && refusal(5, 1).contains("TP size of 5"));
}
