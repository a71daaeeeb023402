//! penstock beside its peers, as Markdown tables of ratios from one interleaved run.
//!
//! `cargo bench -p penstock-bench --bench compare` runs it all and draws `docs/headline.svg`.
//! Add `-- single grid` to run only the sections named, or `-- grid-u64` for a part of one.
//! `-- --list` names the sections.

mod algorithms;
mod bare;
mod chart;
#[path = "../harness/mod.rs"]
mod harness;
mod in_flight;
mod keyed;
mod latency;
mod memory;
mod operations;
mod plans;
mod scale;
mod single;
mod snapshot;
mod traffic;
mod work;

#[global_allocator]
static HEAP: harness::heap::Counting = harness::heap::Counting;

type Section = (&'static str, fn(&mut chart::Chart));

fn main() {
    let sections: &[Section] = &[
        ("traffic", traffic::come_and_go),
        ("single", single::exact),
        ("coarse", single::past_the_floor),
        ("stripes", single::stripes),
        ("grid", keyed::grid),
        ("floor", traffic::floor_of_known_keys),
        ("types", keyed::types),
        ("tuples", keyed::tuples),
        ("latency", latency::tails),
        ("operations", operations::beside_checks),
        ("plans", plans::quota_with_each_call),
        ("calendar", plans::calendar),
        ("inflight", in_flight::permits),
        ("snapshot", snapshot::save_and_restore),
        ("batch", keyed::batches),
        ("shapes", keyed::shapes),
        ("huge", scale::ten_million),
        ("filling", scale::filling),
        ("growth", scale::growth),
        ("cap", scale::at_the_cap),
        ("memory", memory::sizes),
        ("algorithms", algorithms::kinds),
        ("joined", algorithms::joined),
    ];
    if std::env::args().any(|argument| argument == "--list") {
        return sections.iter().for_each(|(name, _)| println!("{name}"));
    }
    let mut chart = chart::Chart::default();
    println!(
        "{}. Times are nanoseconds a decision, over all threads.",
        chart::hardware()
    );
    for (name, run) in sections {
        if harness::selected(name) {
            let start = std::time::Instant::now();
            run(&mut chart);
            eprintln!("({name} took {:.0?})", start.elapsed());
        }
    }
    if std::env::args()
        .skip(1)
        .all(|argument| argument.starts_with('-'))
    {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/headline.svg");
        std::fs::write(path, chart.svg()).expect("the docs folder is writable");
    }
}
