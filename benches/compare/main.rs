//! penstock beside its peers, as Markdown tables of ratios from one interleaved run.
//!
//! `cargo bench --bench compare` runs it all and draws `docs/headline.svg`.
//! `cargo bench --bench compare -- single grid` runs only the sections named.

mod algorithms;
mod chart;
#[path = "../harness/mod.rs"]
mod harness;
mod keyed;
mod scale;
mod single;
mod work;

#[global_allocator]
static HEAP: harness::heap::Counting = harness::heap::Counting;

type Section = (&'static str, fn(&mut chart::Chart));

fn main() {
    let sections: [Section; 9] = [
        ("single", single::exact),
        ("coarse", single::past_the_floor),
        ("grid", keyed::grid),
        ("batch", keyed::batches),
        ("shapes", keyed::shapes),
        ("huge", scale::ten_million),
        ("churn", scale::every_key_new),
        ("algorithms", algorithms::kinds),
        ("joined", algorithms::joined),
    ];
    let mut chart = chart::Chart::default();
    println!(
        "{}. Times are nanoseconds a decision, over all threads.",
        chart::hardware()
    );
    for (name, run) in sections {
        if harness::selected(name) {
            run(&mut chart);
        }
    }
    if sections.iter().all(|(name, _)| harness::selected(name)) {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/headline.svg");
        std::fs::write(path, chart.svg()).expect("the docs folder is writable");
    }
}
