//! Runs the simulator over many seeds. `BT_TEST_SEEDS` sets how many, and `BT_TEST_SEED` runs one
//! with its trace.

use batch_transport::testing::sim::Simulation;

const DEFAULT_SEEDS: u64 = 2000;
const MOST_SHOWN: usize = 40;

fn number(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable} must be a number, not {text:?}")))
}

#[test]
fn every_seed_keeps_the_promises() {
    let runs: Vec<_> = match number("BT_TEST_SEED") {
        Some(seed) => vec![Simulation::new(seed).traced()],
        None => {
            (0..number("BT_TEST_SEEDS").unwrap_or(DEFAULT_SEEDS)).map(Simulation::new).collect()
        }
    };
    let (mut sums, mut violations) = ([0; 4], Vec::new());
    for run in &runs {
        match run.run() {
            Ok(report) => {
                let counts =
                    [report.events, report.delivered, report.errors, report.poisoned_reads];
                sums.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
            }
            Err(violation) => violations.push(violation.to_string()),
        }
    }
    let [events, delivered, errors, poisoned] = sums;
    println!("{events} events, {delivered} results, {errors} errors, {poisoned} poisoned reads");
    let shown = violations[..violations.len().min(MOST_SHOWN)].join("\n");
    assert!(violations.is_empty(), "{} of {} seeds failed:\n{shown}", violations.len(), runs.len());
}

/// In these, a dead reader's packets arrive after those of its successor on the same port.
#[test]
fn late_packets_neither_free_nor_leak_a_held_batch() {
    for seed in [27672, 68945, 69133, 73413] {
        Simulation::new(seed).run().unwrap();
    }
}

#[test]
fn a_seed_always_gives_the_same_run() {
    let digests = || (0..50).map(|seed| Simulation::new(seed).run().unwrap()).collect::<Vec<_>>();
    let (here, elsewhere) = (digests(), std::thread::spawn(digests).join().unwrap());
    assert_eq!(here, elsewhere);
    assert!(here.windows(2).all(|pair| pair[0].digest != pair[1].digest));
}

#[test]
fn disabled_pins_are_caught() {
    for symptom in ["gave wrong bytes", "sent from freed memory"] {
        let mut failures =
            (0..2000).filter_map(|it| Simulation::new(it).without_pins().run().err());
        let caught = failures.find(|violation| violation.complaint.contains(symptom));
        let caught = caught.unwrap_or_else(|| panic!("no seed {symptom}"));
        assert!(caught.to_string().contains(&format!("BT_TEST_SEED={}", caught.seed)));
        assert!(Simulation::new(caught.seed).run().is_ok());
    }
}
