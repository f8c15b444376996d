//! Runs both sides in turn, and keeps the tables and the chart.

use std::path::Path;

use plotters::prelude::*;

use super::servers::Cost;

pub(super) struct Report {
    only: Vec<String>,
    runs: usize,
    ratios: Table,
    growth: Table,
    latency: Table,
    services: Table,
    bars: Vec<Bar>,
}

struct Table {
    name: &'static str,
    header: &'static str,
    rows: Vec<String>,
}

struct Bar {
    label: String,
    ratio: f64,
    aim: f64,
}

impl Report {
    pub(super) fn new(only: Vec<String>, runs: usize) -> Self {
        let table = |name, header| Table { name, header, rows: Vec::new() };
        Self {
            only,
            runs,
            ratios: table("ratios", "Work | Peer | Figure | Theirs | Ours | Ratio | Range | Aim"),
            growth: table("growth", "Work | Size | Wall s | Server CPU s | Server MiB"),
            latency: table("latency", "Event | Median ms | Worst ms | Aim ms"),
            services: table("services", "Work | Result | Aim"),
            bars: Vec::new(),
        }
    }

    /// Every figure is a cost, so a ratio over 1 is in our favour. One with no aim is left out.
    pub(super) fn compare<const N: usize>(
        &mut self,
        work: &str,
        peer: &str,
        figures: [(&str, Option<f64>); N],
        theirs: impl Fn() -> [f64; N],
        ours: impl Fn() -> [f64; N],
    ) {
        if !self.wants(work) {
            return;
        }
        // Each ratio is of two runs next to each other, since the machine's speed drifts. Quick
        // rows are the noisiest, and get more pairs.
        let (started, mut pairs) = (std::time::Instant::now(), Vec::new());
        while pairs.len() < self.runs
            || (pairs.len() < 8 * self.runs && started.elapsed().as_secs() < 3 * self.runs as u64)
        {
            pairs.push(if pairs.len() % 2 == 0 {
                (theirs(), ours())
            } else {
                swap((ours(), theirs()))
            });
        }
        for (index, (figure, aim)) in figures.into_iter().enumerate() {
            let Some(aim) = aim else { continue };
            let [_, theirs, _] = spread(pairs.iter().map(|pair| pair.0[index]));
            let [_, ours, _] = spread(pairs.iter().map(|pair| pair.1[index]));
            let [least, ratio, most] =
                spread(pairs.iter().map(|pair| pair.0[index] / pair.1[index]));
            let verdict = if ratio < aim { ", **short**" } else { "" };
            let [theirs, ours, shown, least, most] =
                [theirs, ours, ratio, least, most].map(three_digits);
            self.ratios.push(format!(
                "{work} | {peer} | {figure} | {theirs} | {ours} | **{shown}** | {least}–{most} | {aim}{verdict}"
            ));
            self.bars.push(Bar { label: format!("{work}: {figure}"), ratio, aim });
        }
    }

    pub(super) fn grow(&mut self, work: &str, sizes: [usize; 2], run: impl Fn(usize) -> Cost) {
        if !self.wants(work) {
            return;
        }
        let runs: Vec<_> = (0..self.runs).map(|_| sizes.map(&run)).collect();
        let figures: [fn(&Cost) -> f64; 3] = [|c| c.wall, |c| c.cpu, |c| c.memory];
        let [small, large] =
            [0, 1].map(|size| figures.map(|of| spread(runs.iter().map(|run| of(&run[size])))[1]));
        self.growth.push(format!(
            "{work} | {} | {}",
            sizes[0],
            small.map(three_digits).join(" | ")
        ));
        let grown =
            [0, 1, 2].map(|i| format!("{} (×{:.1})", three_digits(large[i]), large[i] / small[i]));
        self.growth.push(format!("| {} | {}", sizes[1], grown.join(" | ")));
    }

    pub(super) fn time(&mut self, event: &str, aim_ms: u32, run: impl Fn() -> std::time::Duration) {
        if self.wants(event) {
            let [_, median, worst] = spread((0..2 * self.runs).map(|_| run().as_secs_f64() * 1e3));
            self.latency.push(format!("{event} | {median:.1} | {worst:.1} | {aim_ms}"));
        }
    }

    pub(super) fn note(&mut self, work: &str, aim: &str, run: impl FnOnce() -> String) {
        if self.wants(work) {
            self.services.push(format!("{work} | {} | {aim}", run()));
        }
    }

    pub(super) fn write(&self, docs: &Path) {
        let path = docs.join("performance.md");
        let mut page = std::fs::read_to_string(&path).unwrap();
        for Table { name, header, rows } in
            [&self.ratios, &self.services, &self.growth, &self.latency]
        {
            let (begin, end) = (format!("<!-- {name} -->\n"), format!("<!-- /{name} -->"));
            let old = page.find(&begin).unwrap() + begin.len()..page.find(&end).unwrap();
            let rule = "|---".repeat(header.split('|').count());
            page.replace_range(old, &format!("| {header} |\n{rule}|\n{}", rows.concat()));
        }
        std::fs::write(path, page).unwrap();
        self.draw(&docs.join("performance.svg")).unwrap();
    }

    fn draw(&self, path: &Path) -> Result<(), Box<dyn std::error::Error>> {
        let (bars, font) = (&self.bars, ("sans-serif", 15));
        let area = SVGBackend::new(path, (900, 90 + 24 * bars.len() as u32)).into_drawing_area();
        area.fill(&WHITE)?;
        let longest = bars.iter().map(|bar| bar.ratio).fold(100.0, f64::max);
        let mut chart = ChartBuilder::on(&area)
            .margin(12)
            .x_label_area_size(50)
            .y_label_area_size(360)
            .build_cartesian_2d((0.5..2.0 * longest).log_scale(), -0.5..bars.len() as f64 - 0.5)?;
        let row_label = |row: &f64| {
            bars.iter()
                .rev()
                .nth(row.round() as usize)
                .map_or(String::new(), |bar| bar.label.clone())
        };
        chart
            .configure_mesh()
            .disable_y_mesh()
            .max_light_lines(0)
            .label_style(font)
            .y_labels(bars.len())
            .y_label_formatter(&row_label)
            .x_label_formatter(&|ratio| format!("{ratio}×"))
            .x_desc("The peer's cost over ours. A tick marks the aim.")
            .draw()?;
        for (row, &Bar { ratio, aim, .. }) in (0..).map(f64::from).zip(bars.iter().rev()) {
            let colour = if ratio < aim { RGBColor(230, 159, 0) } else { RGBColor(0, 114, 178) };
            let plot = chart.plotting_area();
            plot.draw(&Rectangle::new([(0.5, row - 0.3), (ratio, row + 0.3)], colour.filled()))?;
            plot.draw(&PathElement::new(
                [(aim, row - 0.42), (aim, row + 0.42)],
                BLACK.stroke_width(2),
            ))?;
            plot.draw(&Text::new(three_digits(ratio), (ratio.max(aim) * 1.08, row + 0.22), font))?;
        }
        Ok(area.present()?)
    }

    fn wants(&self, name: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|word| name.contains(word))
    }
}

impl Table {
    fn push(&mut self, row: String) {
        if self.rows.is_empty() {
            println!("\n| {} |", self.header);
        }
        println!("| {row} |");
        self.rows.push(format!("| {row} |\n"));
    }
}

/// The least, the median and the most.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let median = values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]);
    [values[0], median, values[values.len() - 1]]
}

fn swap<T>((a, b): (T, T)) -> (T, T) {
    (b, a)
}

fn three_digits(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize)
}
