//! The README's chart.

use std::fmt::Write;

/// Workloads, each with how many times as fast as governor penstock was: governor with ahash, and
/// with its defaults. One bucket has no hasher, so there the two are the same.
#[derive(Default)]
pub struct Chart(Vec<(String, [f64; 2])>);

pub fn hardware() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = info
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    format!(
        "{}, {cores} cores",
        model.map_or(std::env::consts::ARCH, |(_, name)| name)
    )
}

impl Chart {
    pub fn add(&mut self, label: impl Into<String>, ratios: [f64; 2]) {
        self.0.push((label.into(), ratios));
    }

    pub fn svg(&self) -> String {
        let (left, top, step) = (330.0, 56, 24);
        let bottom = top + step * self.0.len();
        let most = self.0.iter().map(|bar| bar.1[0]).fold(2.0, f64::max);
        let x = |ratio: f64| left + 400.0 * (2.0 * ratio).log2().max(0.0) / (2.0 * most).log2();
        let mut svg = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='900' height='{}' \
             font-family='sans-serif' font-size='13'>\n\
             <rect width='100%' height='100%' fill='white'/>\n\
             <text x='12' y='22' font-size='15' font-weight='bold'>Speed as a multiple of \
             governor 0.10 with ahash (log scale)</text>\n<text x='12' y='41' fill='#555'>{}</text>\n",
            bottom + 28,
            hardware()
        );
        for tick in (0..)
            .map(|power| 2f64.powi(power))
            .take_while(|&tick| tick <= most)
        {
            let (x, colour) = (x(tick), if tick == 1.0 { "#333" } else { "#ddd" });
            let _ = writeln!(
                svg,
                "<path d='M{x:.0} {top}V{bottom}' stroke='{colour}'/>\
                 <text x='{x:.0}' y='{}' text-anchor='middle' fill='#555'>{tick}x</text>",
                bottom + 16
            );
        }
        for (index, (label, [ratio, defaults])) in self.0.iter().enumerate() {
            let (y, from, to) = (top + step * index, x(ratio.min(1.0)), x(ratio.max(1.0)));
            let beside = if ratio == defaults {
                String::new()
            } else {
                format!(" ({defaults:.1}x its defaults)")
            };
            let colour = if *ratio < 1.1 { "#999" } else { "#1f6feb" };
            let _ = writeln!(
                svg,
                "<text x='{:.0}' y='{baseline}' text-anchor='end'>{label}</text>\
                 <rect x='{from:.0}' y='{}' width='{:.0}' height='16' fill='{colour}'/>\
                 <text x='{:.0}' y='{baseline}'>{ratio:.1}x<tspan fill='#777'>{beside}</tspan></text>",
                left - 8.0,
                y + 4,
                to - from,
                to + 6.0,
                baseline = y + 17,
            );
        }
        svg + "</svg>\n"
    }
}
