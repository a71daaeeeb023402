//! Draws one bursty input through each algorithm, from the limiter's own decisions.
//!
//! `cargo run --example picture > docs/algorithms.svg`

use std::time::Duration;

use penstock::{Error, Limiter, MockClock};

const QUOTAS: [&str; 6] = [
    "10/s",
    "10/s stepped burst 15",
    "10/s leaky",
    "10/s fixed",
    "10/s sliding",
    "10/s log",
];
const ROW: usize = 48;

fn x(millis: u64) -> u64 {
    190 + millis * 14 / 100
}

fn main() -> Result<(), Error> {
    // A burst across a window's edge, a trickle, a pause, and a long flood.
    let input: Vec<u64> = (700..1_300)
        .step_by(20)
        .chain((1_500..2_300).step_by(200))
        .chain((3_200..5_000).step_by(25))
        .collect();
    let bottom = 30 + ROW * QUOTAS.len();
    println!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='1080' height='{}'",
        bottom + 26
    );
    println!(
        " font-family='sans-serif' font-size='13'><rect width='100%' height='100%' fill='white'/>"
    );
    println!(
        "<text x='{}' y='18'>Tall blue calls pass; short grey ones are denied.</text>",
        x(0)
    );
    println!("<text x='905' y='18'>passed; most in any 1 s</text>");
    for second in 0..=5 {
        let x = x(second * 1_000);
        println!("<path d='M{x} 28V{bottom}' stroke='#ddd'/>");
        println!(
            "<text x='{x}' y='{}' text-anchor='middle'>{second} s</text>",
            bottom + 16
        );
    }
    for (index, quota) in QUOTAS.into_iter().enumerate() {
        let clock = MockClock::new();
        let limiter = Limiter::builder(quota.parse()?)
            .clock(clock.clone())
            .build()?;
        let (passed, denied): (Vec<u64>, Vec<u64>) = input.iter().partition(|&&millis| {
            clock.set(Duration::from_millis(millis));
            limiter.try_acquire(1).is_ok()
        });
        let y = 20 + ROW * (index + 1);
        for (calls, height, colour) in [(&denied, 8, "#aaa"), (&passed, 28, "#1f6feb")] {
            let path: String = calls
                .iter()
                .map(|&at| format!("M{} {y}v-{height}", x(at)))
                .collect();
            println!("<path d='{path}' stroke='{colour}' stroke-width='2'/>");
        }
        let in_second = |&from: &u64| {
            passed
                .iter()
                .filter(|at| (from..from + 1_000).contains(at))
                .count()
        };
        let most = passed.iter().map(in_second).max().unwrap_or(0);
        println!(
            "<text x='8' y='{}' font-family='monospace'>{quota}</text>",
            y - 8
        );
        println!(
            "<text x='905' y='{}'>{}; {most}</text>",
            y - 8,
            passed.len()
        );
    }
    println!("</svg>");
    Ok(())
}
