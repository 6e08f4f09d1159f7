//! Latency and bandwidth against size, as SVG.

use std::path::{Path, PathBuf};

use multirail::units::format_size;
use plotters::coord::Shift;
use plotters::prelude::*;
use rustix::fs::{Access, access};
use rustix::io::Errno;

use super::report::{Report, Row};
use crate::Result;

/// From Okabe and Ito's palette, which readers who are colour-blind can tell apart.
pub(super) const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(0, 0, 0),
];
const GRID: RGBColor = RGBColor(225, 225, 225);
const FONT: &str = "sans-serif";
const PANEL_SIZE: (u32, u32) = (520, 380);
const LEGEND_LINE: u32 = 20;
const LABEL_CHARS_MAX: usize = 120;
const TICKS_MAX: usize = 8;
/// Figures may come from another host, so they are held to what an axis can show.
const FIGURES: (f64, f64) = (1e-6, 1e9);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// The ending keeps a slip of the hand, such as a plugin's name, from being overwritten.
pub(super) fn svg_name(text: &str) -> Result<PathBuf, &'static str> {
    let file = PathBuf::from(text);
    match file.extension() {
        Some(ending) if ending.eq_ignore_ascii_case("svg") => Ok(file),
        _ => Err("a plot is SVG, so its name must end in .svg"),
    }
}

/// Finds a wrong name before the sweep has been spent on it. It changes nothing.
pub(super) fn check_writable(file: &Path) -> Result<()> {
    let outcome = match access(file, Access::WRITE_OK) {
        Ok(()) if file.is_dir() => Err(Errno::ISDIR),
        Err(Errno::NOENT) => access(file.with_file_name("."), Access::WRITE_OK),
        other => other,
    };
    outcome.map_err(|error| unwritable(file, error.into()))
}

pub(super) fn write(file: &Path, reports: &[Report]) -> Result<()> {
    let series: Vec<_> = reports.iter().map(|report| (report.label(), &report.results[..])).collect();
    std::fs::write(file, draw(&series)?).map_err(|error| unwritable(file, error))
}

fn unwritable(file: &Path, error: std::io::Error) -> crate::Failure {
    format!("cannot write the plot {}: {error}", file.display()).into()
}

fn draw(series: &[(String, &[Row])]) -> Result<String> {
    let mut svg = String::new();
    let size = (2 * PANEL_SIZE.0, PANEL_SIZE.1 + LEGEND_LINE * series.len() as u32 + LEGEND_LINE / 2);
    let root = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    root.fill(&WHITE)?;
    let (panels, legend) = root.split_vertically(PANEL_SIZE.1);
    let (left, right) = panels.split_horizontally(PANEL_SIZE.0);
    panel(&left, "Latency, one way (µs)", series, |row| row.latency_us, Axis::logarithmic)?;
    panel(&right, "Bandwidth (Gbit/s)", series, |row| row.bandwidth_gbps, Axis::linear)?;
    for (((label, _), colour), y) in series.iter().zip(COLOURS).zip((8..).step_by(LEGEND_LINE as usize)) {
        legend.draw(&PathElement::new([(65, y), (95, y)], colour.stroke_width(3)))?;
        legend.draw(&Text::new(printable(label), (103, y - 6), (FONT, 16)))?;
    }
    root.present()?;
    drop((root, panels, legend, left, right));
    Ok(svg)
}

/// XML has no way to write a control character, and a plugin's name may hold anything.
fn printable(label: &str) -> String {
    let is_barred = |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}');
    label.chars().take(LABEL_CHARS_MAX).map(|c| if is_barred(c) { '\u{fffd}' } else { c }).collect()
}

fn panel(
    area: &Area<'_>,
    title: &str,
    series: &[(String, &[Row])],
    figure: fn(&Row) -> f64,
    axis: fn(f64, f64) -> Axis,
) -> Result<()> {
    let figure = |row: &Row| figure(row).clamp(FIGURES.0, FIGURES.1);
    let rows = || series.iter().flat_map(|(_, rows)| rows.iter());
    let x = Axis::sizes(rows().map(|row| row.size_bytes));
    let [least, most] = [f64::min, f64::max].map(|pick| rows().map(figure).reduce(pick).unwrap_or(1.0));
    let y = axis(least, most);

    let mut builder = ChartBuilder::on(area);
    builder.caption(title, (FONT, 20)).margin(10).margin_right(30).x_label_area_size(45).y_label_area_size(55);
    let [across, up] =
        [&x, &y].map(|axis| axis.range.clone().with_key_points(axis.ticks.iter().map(|tick| tick.0).collect()));
    let mut chart = builder.build_cartesian_2d(across, up)?;
    chart
        .configure_mesh()
        .bold_line_style(GRID)
        .label_style((FONT, 15))
        .x_desc("Message size")
        .x_label_formatter(&|&place| x.label(place))
        .y_label_formatter(&|&place| y.label(place))
        .draw()?;
    for ((_, rows), colour) in series.iter().zip(COLOURS) {
        let points = rows.iter().map(|row| (x.place(row.size_bytes as f64), y.place(figure(row))));
        chart.draw_series(LineSeries::new(points, colour.filled().stroke_width(2)).point_size(2))?;
    }
    Ok(())
}

/// Maps figures to whole numbers, since plotters takes ticks of our choice only on such an axis.
struct Axis {
    /// How many places there are to a unit, or `None` for a logarithmic axis.
    scale: Option<f64>,
    range: std::ops::Range<i32>,
    ticks: Vec<(i32, String)>,
}

impl Axis {
    const PLACES: f64 = 1000.0;

    /// It runs from the first of `ticks` to the last.
    fn new(scale: Option<f64>, ticks: Vec<(f64, String)>) -> Self {
        let mut axis = Self { scale, range: 0..0, ticks: Vec::new() };
        axis.ticks = ticks.into_iter().map(|(value, label)| (axis.place(value), label)).collect();
        let [first, last] = [axis.ticks.first(), axis.ticks.last()].map(|tick| tick.map_or(0, |tick| tick.0));
        axis.range = if first == last { first - 1..last + 1 } else { first..last };
        let stride = axis.ticks.len().div_ceil(TICKS_MAX).max(1);
        axis.ticks = axis.ticks.into_iter().step_by(stride).collect();
        axis
    }

    fn sizes(sizes: impl Iterator<Item = usize>) -> Self {
        let sizes: std::collections::BTreeSet<_> = sizes.collect();
        Self::new(None, sizes.into_iter().map(|size| (size as f64, format_size(size))).collect())
    }

    fn logarithmic(least: f64, most: f64) -> Self {
        let first = round_numbers().take_while(|&number| number <= least).last().unwrap_or(least);
        let last = round_numbers().find(|&number| number >= most && number > first).unwrap_or(most);
        let ticks = round_numbers().filter(|number| (first..=last).contains(number));
        Self::new(None, ticks.map(|number| (number, number.to_string())).collect())
    }

    fn linear(_least: f64, most: f64) -> Self {
        let step = round_numbers().find(|step| step * (TICKS_MAX - 1) as f64 >= most).unwrap_or(most);
        let decimals = (-step.log10()).ceil().max(0.0) as usize;
        let ticks = (0..=(most / step).ceil() as u32).map(|count| f64::from(count) * step);
        Self::new(Some(Self::PLACES / step), ticks.map(|value| (value, format!("{value:.decimals$}"))).collect())
    }

    /// Zero has no logarithm, so empty messages go one doubling before those of a byte.
    fn place(&self, value: f64) -> i32 {
        let logarithm = || if value == 0.0 { -1.0 } else { value.log2() };
        self.scale.map_or_else(|| logarithm() * Self::PLACES, |scale| value * scale).round() as i32
    }

    fn label(&self, place: i32) -> String {
        self.ticks.iter().find(|tick| tick.0 == place).map(|tick| tick.1.clone()).unwrap_or_default()
    }
}

/// 1, 2 and 5 times each power of ten that figures can have, rising. Dividing gives 0.002 and not its neighbour.
fn round_numbers() -> impl Iterator<Item = f64> {
    (0..=16).flat_map(|power| [1, 2, 5].map(|digit| (digit * 10_u64.pow(power)) as f64 / 1e6))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(size: usize, latency: f64, bandwidth: f64) -> Row {
        let row = serde_json::json!({
            "size_bytes": size, "latency_us": latency, "latency_p99_us": latency, "bandwidth_gbps": bandwidth,
            "messages_per_second": 1, "messages_verified": 1,
        });
        serde_json::from_value(row).unwrap()
    }

    fn labels(axis: &Axis) -> Vec<&str> {
        axis.ticks.iter().map(|tick| tick.1.as_str()).collect()
    }

    /// The centres of the markers, in the order of drawing.
    fn markers(svg: &str) -> Vec<(i32, i32)> {
        let centre = |circle: &str| [1, 3].map(|index| circle.split('"').nth(index).unwrap().parse().unwrap()).into();
        svg.split("<circle ").skip(1).map(centre).collect()
    }

    #[test]
    fn ticks_are_round_numbers_that_enclose_the_figures() {
        assert_eq!(labels(&Axis::logarithmic(6.1, 130.0)), ["5", "10", "20", "50", "100", "200"]);
        assert_eq!(labels(&Axis::logarithmic(0.2, 0.2)), ["0.2", "0.5"]);
        assert_eq!(labels(&Axis::linear(3.0, 31.0)), ["0", "5", "10", "15", "20", "25", "30", "35"]);
        assert_eq!(labels(&Axis::linear(0.0, 0.25)), ["0.00", "0.05", "0.10", "0.15", "0.20", "0.25"]);
        assert_eq!(labels(&Axis::sizes((3..=23).map(|power| 1 << power)))[..3], ["8B", "64B", "512B"]);
    }

    #[test]
    fn a_slower_plugin_is_drawn_higher_for_latency_and_lower_for_bandwidth() {
        let (fast, slow) = ([row(8, 5.0, 1.0), row(64, 10.0, 8.0)], [row(8, 10.0, 0.5), row(64, 20.0, 4.0)]);
        let points = markers(&draw(&[("fast".into(), &fast), ("slow".into(), &slow)]).unwrap());
        let [fast_8, fast_64, slow_8, _, _, fast_rate, _, slow_rate] = points[..] else { panic!("{points:?}") };
        assert!(fast_8.0 == slow_8.0 && fast_8.0 < fast_64.0 && fast_64.0 < fast_rate.0, "{points:?}");
        // In SVG, y grows downwards.
        assert!(slow_8.1 < fast_8.1 && slow_8.1 == fast_64.1 && slow_rate.1 > fast_rate.1, "{points:?}");
    }

    #[test]
    fn any_figures_and_any_name_make_a_plot() {
        let wild = [row(usize::MAX, f64::MAX, f64::MAX), row(0, -1.0, -1.0), row(1, 0.0, 0.0)];
        for rows in [&[][..], &[row(0, 5.0, 0.0)], &wild] {
            let svg = draw(&[("<a&b>\u{1b}".into(), rows)]).unwrap();
            assert_eq!(markers(&svg).len(), 2 * rows.len());
            assert!(svg.contains("&lt;a&amp;b&gt;\u{fffd}") && svg.trim_end().ends_with("</svg>"), "{svg}");
        }
    }
}
