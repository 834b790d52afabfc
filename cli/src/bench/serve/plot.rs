//! The results, as SVG.

use plotters::coord::Shift;
use plotters::prelude::*;

use super::report::Report;
use super::summary::{Distribution, GOOD_PERCENT, Summary};
use crate::table::one_line;
use crate::terminal::escape_controls;

const SIZE: (u32, u32) = (900, 380);
const FONT: &str = "sans-serif";
const INK: RGBColor = RGBColor(0x1f, 0x6f, 0xb5);
const GRID: RGBColor = RGBColor(0xe4, 0xe4, 0xe4);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

struct Panel {
    x_label: &'static str,
    y_label: &'static str,
    points: Vec<(f64, f64)>,
    has_dots: bool,
    /// A level to mark.
    limit: Option<f64>,
}

pub fn svg(report: &Report) -> anyhow::Result<String> {
    let failed: usize = report.runs.iter().map(|run| run.failed).sum();
    let (subject, panels) = match &report.goodput {
        Some(goodput) => {
            (format!("goodput {:.2} a second", goodput.requests_per_second.unwrap_or(0.0)), search(report))
        }
        None => (report.runs[0].pace.to_string(), latencies(report)),
    };
    let title = format!("{}: {}, {subject}, {failed} failed", escape_controls(&one_line(&report.model)), report.load);
    let mut svg = String::new();
    {
        let root = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        root.fill(&WHITE)?;
        let areas = root.margin(10, 0, 0, 0).titled(&title, (FONT, 19))?.split_evenly((1, panels.len()));
        areas.iter().zip(&panels).try_for_each(|(area, panel)| draw(area, panel))?;
        root.present()?;
    }
    Ok(svg)
}

fn latencies(report: &Report) -> Vec<Panel> {
    let panel = |y_label, distribution: &Option<Distribution>, limit: Option<f64>| {
        let curve = |distribution: &Distribution| {
            (0..=1000).step_by(2).map(|at| (at as f64 / 10.0, 1e3 * distribution.at_permille(at))).collect()
        };
        let points = distribution.as_ref().map(curve).unwrap_or_default();
        Panel { x_label: "Percentile", y_label, points, has_dots: false, limit: limit.map(|limit| 1e3 * limit) }
    };
    let run = &report.runs[0];
    vec![
        panel("Time to first token, ms", &run.ttft, report.limits.max_ttft),
        panel("Inter-token latency, ms", &run.itl, None),
    ]
}

fn search(report: &Report) -> Vec<Panel> {
    let panel = |y_label, value: fn(&Summary) -> Option<f64>, limit| {
        let mut points: Vec<_> = report.runs.iter().filter_map(|run| run.sent_per_second.zip(value(run))).collect();
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        Panel { x_label: "Requests sent a second", y_label, points, has_dots: true, limit }
    };
    vec![
        panel("Within both limits, %", |run| Some(100.0 * run.share_within_limits()), Some(GOOD_PERCENT as f64)),
        panel("p90 time to first token, s", |run| run.ttft.as_ref().map(|it| it.p90), report.limits.max_ttft),
        panel("p90 time per output token, s", |run| run.tpot.as_ref().map(|it| it.p90), report.limits.max_tpot),
    ]
}

fn draw(area: &Area, panel: &Panel) -> anyhow::Result<()> {
    let top = |values: &mut dyn Iterator<Item = f64>| 1.05 * values.fold(1e-3, f64::max);
    let right = top(&mut panel.points.iter().map(|point| point.0));
    let top = top(&mut panel.points.iter().map(|point| point.1).chain(panel.limit));
    let mut chart = ChartBuilder::on(area);
    let mut chart =
        chart.margin(14).x_label_area_size(42).y_label_area_size(62).build_cartesian_2d(0.0..right, 0.0..top)?;
    let number = |value: &f64| ((value * 1e6).round() / 1e6).to_string();
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID)
        .x_labels(6)
        .y_labels(6)
        .x_label_formatter(&number)
        .y_label_formatter(&number)
        .label_style((FONT, 15))
        .x_desc(panel.x_label)
        .y_desc(panel.y_label)
        .draw()?;
    chart.draw_series(panel.limit.map(|limit| PathElement::new([(0.0, limit), (right, limit)], RED)))?;
    chart.draw_series(LineSeries::new(panel.points.iter().copied(), INK.stroke_width(2)))?;
    chart.draw_series(
        panel.points.iter().filter(|_| panel.has_dots).map(|&point| Circle::new(point, 4, INK.filled())),
    )?;
    Ok(())
}
