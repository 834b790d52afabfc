//! Runs the router's own policies on 16 simulated workers, and compares `--auto-roles` with every fixed ratio.
//!
//! The workers, the network and the clock are models. The choice of workers, the hand-off decision, the measured costs,
//! the demand and the balancer are the code that a router runs, and they see only what a router would see.

mod cluster;
mod load;
mod worker;

use self::cluster::{Outcome, WORKERS, run};
use self::load::{CPU, GPU, Scenario, Shape};

const LONG_PROMPTS: Shape = Shape { prompt_tokens: 4000, answer_tokens: 100 };
const LONG_ANSWERS: Shape = Shape { prompt_tokens: 300, answer_tokens: 1000 };
const SWINGS: Scenario = Scenario {
    machine: GPU,
    phases: &[LONG_PROMPTS, LONG_ANSWERS, LONG_PROMPTS, LONG_ANSWERS],
    phase_seconds: 180.0,
    utilization: 0.8,
    patience: 5.0,
};

/// The goodput of `--auto-roles`, which starts from an even split, against that of fixed ratios.
struct Comparison {
    auto: Outcome,
    /// Against the best ratio for each phase.
    of_best_for_each_phase: f64,
    /// Against the one ratio that is best over all phases.
    of_best_single: f64,
}

impl Comparison {
    /// A fixed ratio begins each phase with an empty cluster, so it never pays for the queue of the phase before.
    fn of(scenario: &Scenario, seed: u64) -> Self {
        let phases = scenario.arrivals(seed);
        let goodputs = |prefill| Vec::from_iter(phases.iter().map(|it| run(scenario, it, prefill, false).good));
        let fixed = Vec::from_iter((1..WORKERS).map(goodputs));
        let best_for_each: usize = (0..phases.len()).filter_map(|at| fixed.iter().map(|it| it[at]).max()).sum();
        let best_single = fixed.iter().map(|goodputs| goodputs.iter().sum::<usize>()).max().unwrap();
        let auto = run(scenario, &phases.concat(), WORKERS / 2, true);
        let [of_best_for_each_phase, of_best_single] =
            [best_for_each, best_single].map(|best| auto.good as f64 / best as f64);
        Self { auto, of_best_for_each_phase, of_best_single }
    }

    fn print(&self, name: &str, seed: u64) {
        let Self { auto: Outcome { offered, good, switches }, of_best_for_each_phase, of_best_single } = self;
        println!(
            "{name}, seed {seed}: {good} of {offered} requests are good after {} switches; \
             {:.1}% of the best ratio for each phase; {of_best_single:.2}x the best single ratio",
            switches.len(),
            100.0 * of_best_for_each_phase
        );
    }
}

#[test]
fn auto_roles_nears_the_best_ratio_for_each_phase_and_beats_the_best_single_one() {
    let comparison = Comparison::of(&SWINGS, 1);
    comparison.print("swings", 1);
    assert!(comparison.of_best_for_each_phase >= 0.9 && comparison.of_best_single >= 1.3);
}

#[test]
fn a_steady_load_settles_on_a_ratio_and_keeps_it() {
    let scenario = Scenario { phases: &[Shape { prompt_tokens: 1500, answer_tokens: 400 }], ..SWINGS };
    let Outcome { offered, good, switches } = run(&scenario, &scenario.arrivals(1).concat(), 1, true);
    let late = switches.iter().filter(|at| (scenario.phase_seconds / 3.0..scenario.phase_seconds).contains(at)).count();
    assert!(good * 10 >= offered * 9 && late <= 2, "{good} of {offered} are good, with switches at {switches:?}");
}

#[test]
#[ignore = "it prints the table in docs/roles.md"]
fn other_loads_and_seeds() {
    const MILD: [Shape; 2] =
        [Shape { prompt_tokens: 2000, answer_tokens: 200 }, Shape { prompt_tokens: 800, answer_tokens: 600 }];
    const THREE: [Shape; 3] = [
        Shape { prompt_tokens: 500, answer_tokens: 2000 },
        Shape { prompt_tokens: 12_000, answer_tokens: 200 },
        Shape { prompt_tokens: 1500, answer_tokens: 400 },
    ];
    const SMALL: [Shape; 2] =
        [Shape { prompt_tokens: 1000, answer_tokens: 30 }, Shape { prompt_tokens: 100, answer_tokens: 300 }];
    let scenarios = [
        ("swings", SWINGS),
        ("phases of 60 s", Scenario { phase_seconds: 60.0, ..SWINGS }),
        ("90% load", Scenario { utilization: 0.9, ..SWINGS }),
        ("60% load", Scenario { utilization: 0.6, ..SWINGS }),
        ("impatient clients", Scenario { patience: 0.8, ..SWINGS }),
        ("mild swings", Scenario { phases: &MILD, ..SWINGS }),
        ("three shapes", Scenario { phases: &THREE, ..SWINGS }),
        ("CPU workers", Scenario { machine: CPU, phases: &SMALL, ..SWINGS }),
    ];
    for (name, scenario) in scenarios {
        (101..=103).for_each(|seed| Comparison::of(&scenario, seed).print(name, seed));
        let Outcome { offered, good, .. } = run(&scenario, &scenario.arrivals(101).concat(), 0, false);
        println!("{name}, seed 101: {good} of {offered} requests are good on unified workers");
    }
}
