//! Every family's program is well formed for every rank, and the ranks have the whole model between them.

use std::collections::BTreeMap;
use std::mem::discriminant;
use std::ops::Range;

use baton_program::{Op, Parallelism, Program, Split, SplitError};

use crate::{architecture, config_in, tiny_models};

const ALL_REDUCES: Parallelism = Parallelism { ep: 1, all_reduces: true };

/// For each row of each tensor, the columns that any of `programs` loads. They must leave no gap.
fn weights_loaded(programs: &[Program]) -> BTreeMap<(&str, usize), Range<usize>> {
    let mut loaded = BTreeMap::new();
    for program in programs {
        let matrices = program.matrices.iter().flat_map(|spec| spec.parts.iter().map(|part| (part, spec.inputs)));
        for (part, inputs) in matrices.chain(program.vectors.iter().flat_map(|spec| &spec.parts).map(|part| (part, 1)))
        {
            let first = part.input_shard.map_or(0, |shard| shard.first);
            for row in part.own.clone() {
                let columns = loaded.entry((&*part.name, row)).or_insert(0..0);
                assert!(first <= columns.end, "{part:?}");
                columns.end = columns.end.max(first + inputs);
            }
        }
    }
    loaded
}

#[test]
fn under_any_split_each_rank_passes_its_check_and_every_weight_has_a_rank() {
    for folder in tiny_models() {
        let architecture = architecture(&config_in(&folder)).unwrap();
        let whole = [architecture.whole().clone()];
        let all_weights = weights_loaded(&whole);
        for (tp, pp) in (1..=4).flat_map(|tp| (1..=architecture.config().layers).map(move |pp| (tp, pp))) {
            if let Err(SplitError::SharedKv { most: 2.., .. }) = architecture.check_split(Split { tp, pp, rank: 0 }) {
                continue;
            }
            for parallelism in [Parallelism::default(), ALL_REDUCES] {
                let program = |rank| architecture.program_with(Split { tp, pp, rank }, parallelism).unwrap();
                let ranks = Vec::from_iter((0..tp * pp).map(program));
                assert!(weights_loaded(&ranks) == all_weights, "{folder:?}, TP {tp}, PP {pp}, {parallelism:?}");
                for program in &ranks {
                    assert_eq!(program.check(), Ok(()), "{folder:?}, {:?}", program.split);
                    let retentions = |program: &Program| Vec::from_iter(program.caches.iter().map(|it| it.retention));
                    assert_eq!(retentions(program), retentions(&whole[0]));
                    assert_eq!(collectives(program).is_empty(), tp == 1);
                    let reduces = program.ops.iter().any(|op| matches!(op, Op::AllReduce(_)));
                    assert!(parallelism.all_reduces || !reduces);
                    let kinds = |program: &Program| {
                        Vec::from_iter(collectives(program).into_iter().map(|at| (at, discriminant(&program.ops[at]))))
                    };
                    assert_eq!(kinds(program), kinds(&ranks[program.split.stage() * tp]), "{folder:?}");
                }
            }
        }
    }
}

/// The places of its gathers and all-reduces.
fn collectives(program: &Program) -> Vec<usize> {
    (0..program.ops.len()).filter(|&at| matches!(program.ops[at], Op::Gather(_) | Op::AllReduce(_))).collect()
}

#[test]
fn a_layer_has_four_gathers_or_two_all_reduces_and_a_program_that_lacks_one_fails_its_check() {
    for (name, parallelism, in_layer, complaint) in [
        ("tiny-qwen3", Parallelism::default(), 4, "not gathered"),
        ("tiny-qwen3", ALL_REDUCES, 2, "not all-reduced"),
        ("tiny-qwen3_next", ALL_REDUCES, 2, "not all-reduced"),
        ("tiny-deepseek_v3", ALL_REDUCES, 2, "not all-reduced"),
    ] {
        let architecture = architecture(&config_in(&crate::fixture(name))).unwrap();
        let program = architecture.program_with(Split { tp: 2, pp: 1, rank: 1 }, parallelism).unwrap();
        assert_eq!(collectives(&program).len(), in_layer * architecture.config().layers, "{name}");
        for at in collectives(&program) {
            let mut program = program.clone();
            program.ops.remove(at);
            assert!(program.check().unwrap_err().to_string().contains(complaint), "{name}");
        }
    }
}

#[test]
fn a_split_that_leaves_a_rank_nothing_is_refused() {
    let architecture = architecture(&config_in(&crate::fixture("tiny-qwen3"))).unwrap();
    let refusal = |tp, pp| architecture.program(Split { tp, pp, rank: 0 }).unwrap_err().to_string();
    assert!(refusal(1, 3).contains("2 layers") && refusal(5, 1).contains("TP size of 5"));
}
