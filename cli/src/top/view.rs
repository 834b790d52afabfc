//! The lines of the screen: a title, the cluster's rates with their charts, and the workers.

use baton_server::WorkerStatus;
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};

use super::cell::fit;
use super::history::{Activity, History};
use super::metrics::{CACHED_TOKENS, ENDED, FIRST_TOKEN, INTER_TOKEN, OUTPUT_TOKENS, PROMPT_TOKENS, REPLIES};
use super::workers;
use crate::units::{count, or_dash, percent, time};

const LEVELS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const LABEL_WIDTH: usize = 12;
const VALUE_WIDTH: usize = 12;
const DETAIL_WIDTH: usize = 36;
/// A lower screen has only the title and the workers.
const MIN_HEIGHT_FOR_RATES: usize = 15;

/// The whole report, with no limit on the height.
pub fn report(origin: &str, history: &History, width: usize) -> Vec<Line<'static>> {
    let recent = history.recent();
    let mut lines = vec![title(origin, history, width), Line::default()];
    lines.extend(rates(history, &recent, 0));
    lines.push(Line::default());
    lines.extend(workers::table(workers_of(history), &recent, width));
    lines
}

/// A screenful. It moves `first_worker` back if that would leave the screen part empty.
pub fn page(
    origin: &str,
    history: &History,
    width: usize,
    height: usize,
    first_worker: &mut usize,
) -> Vec<Line<'static>> {
    let (recent, workers) = (history.recent(), workers_of(history));
    let mut lines = vec![title(origin, history, width), Line::default()];
    if height >= MIN_HEIGHT_FOR_RATES {
        lines.extend(rates(history, &recent, width.saturating_sub(LABEL_WIDTH + VALUE_WIDTH + DETAIL_WIDTH)));
        lines.push(Line::default());
    }
    let mut footer = format!("q quit   rates over {:.0} s   █ held ▒ cached", recent.seconds);
    match &history.latest {
        None => lines.push("Connecting...".into()),
        Some(Err(error)) => {
            lines.extend(wrap(&format!("{error:#}. Still trying."), width).map(|line| line.red().into()))
        }
        Some(Ok(_)) if workers.is_empty() => lines.push("No workers yet.".into()),
        Some(Ok(_)) => {
            let room = height.saturating_sub(lines.len() + 2).max(1);
            *first_worker = workers.len().saturating_sub(room).min(*first_worker);
            let mut table = workers::table(workers, &recent, width).into_iter();
            lines.extend(table.next());
            lines.extend(table.skip(*first_worker).take(room));
            if workers.len() > room {
                footer += &format!("   ↑↓ workers {}-{} of {}", *first_worker + 1, *first_worker + room, workers.len());
            }
        }
    }
    lines.resize(height.saturating_sub(1), Line::default());
    lines.push(footer.dim().into());
    lines
}

fn workers_of(history: &History) -> &[WorkerStatus] {
    history.latest.iter().flatten().next().map_or(&[], |sample| &sample.status.workers)
}

fn title(origin: &str, history: &History, width: usize) -> Line<'static> {
    let workers = workers_of(history);
    let healthy = workers.iter().filter(|worker| worker.healthy).count();
    let health = match &history.latest {
        None => Span::default(),
        Some(Err(_)) => "no answer".red(),
        Some(Ok(_)) => {
            let color = if healthy == workers.len().max(1) { Color::Green } else { Color::Red };
            format!("{healthy}/{} up", workers.len()).fg(color)
        }
    };
    let model = workers.iter().map(|worker| worker.model.as_str()).find(|model| !model.is_empty());
    let subject = format!("  {origin}  {}", model.unwrap_or_default());
    let subject = fit(&subject, width.saturating_sub("baton top ".len() + health.width()));
    Line::from(vec!["baton top".bold(), subject.into(), " ".into(), health.bold()])
}

/// A line of the summary.
struct Rate {
    label: &'static str,
    value: fn(&Activity) -> Option<f64>,
    show: fn(f64) -> String,
    detail: fn(&Activity, &[WorkerStatus]) -> String,
    color: Color,
}

const RATES: [Rate; 7] = [
    Rate {
        label: "Requests",
        value: |activity| activity.rate(activity.metrics.total(ENDED)),
        show: |rate| format!("{}/s", count(rate)),
        detail: |Activity { metrics, .. }, _| {
            let (refused, failed) = (metrics.labelled(REPLIES, "\"429\""), metrics.labelled(ENDED, "\"failed\""));
            format!("{} refused  {} failed", count(refused), count(failed))
        },
        color: Color::Cyan,
    },
    Rate {
        label: "Prompts",
        value: |activity| activity.rate(activity.metrics.total(PROMPT_TOKENS)),
        show: |rate| format!("{} tok/s", count(rate)),
        detail: |_, workers| {
            let (requests, tokens) = (sum(workers, |it| it.waiting), sum(workers, |it| it.waiting_tokens));
            format!("{} waiting, with {} tokens", count(requests), count(tokens))
        },
        color: Color::Cyan,
    },
    Rate {
        label: "Output",
        value: |activity| activity.rate(activity.metrics.total(OUTPUT_TOKENS)),
        show: |rate| format!("{} tok/s", count(rate)),
        detail: |_, workers| {
            // Both workers of a hand-off count it as waiting or running, but only decode counts it as a request.
            let running = sum(workers, |it| it.requests) - sum(workers, |it| it.waiting);
            format!("{} running", count(running.max(0.0)))
        },
        color: Color::Cyan,
    },
    Rate {
        label: "Cache hits",
        value: |activity| hits(activity, ""),
        show: percent,
        detail: |activity, _| {
            let [l1, l2, l3, peer] =
                ["device", "host", "storage", "peer"].map(|tier| or_dash(hits(activity, tier), percent));
            format!("L1 {l1}  L2 {l2}  L3 {l3}  peer {peer}")
        },
        color: Color::Green,
    },
    Rate {
        label: "KV transfer",
        value: |activity| activity.workers_rate(|totals| totals.transferred_bytes),
        show: |rate| format!("{} MB/s", count(rate / 1e6)),
        detail: |activity, _| {
            format!("{} tok/s handed off", or_dash(activity.workers_rate(|totals| totals.transferred_tokens), count))
        },
        color: Color::Green,
    },
    Rate {
        label: "First token",
        value: |activity| activity.metrics.quantile(FIRST_TOKEN, 0.5),
        show: |median| format!("p50 {}", time(median)),
        detail: |activity, _| tail(activity, FIRST_TOKEN),
        color: Color::Yellow,
    },
    Rate {
        label: "Token gap",
        value: |activity| activity.metrics.quantile(INTER_TOKEN, 0.5),
        show: |median| format!("p50 {}", time(median)),
        detail: |activity, _| tail(activity, INTER_TOKEN),
        color: Color::Yellow,
    },
];

fn sum(workers: &[WorkerStatus], of: fn(&WorkerStatus) -> usize) -> f64 {
    workers.iter().fold(0.0, |sum, worker| sum + of(worker) as f64)
}

fn hits(activity: &Activity, tier: &str) -> Option<f64> {
    let tokens = activity.metrics.total(PROMPT_TOKENS);
    (tokens > 0.0).then(|| activity.metrics.labelled(CACHED_TOKENS, tier) / tokens)
}

fn tail(activity: &Activity, histogram: &str) -> String {
    let [p90, p99] = [0.9, 0.99].map(|share| or_dash(activity.metrics.quantile(histogram, share), time));
    format!("p90 {p90}  p99 {p99}")
}

fn rates(history: &History, recent: &Activity, chart_width: usize) -> [Line<'static>; RATES.len()] {
    let charted = history.intervals.range(history.intervals.len().saturating_sub(chart_width)..);
    let is_up = matches!(history.latest, Some(Ok(_)));
    RATES.map(|rate| {
        let detail = if is_up { (rate.detail)(recent, workers_of(history)) } else { String::new() };
        let chart = chart(&charted.clone().map(rate.value).collect::<Vec<_>>());
        Line::from(vec![
            fit(rate.label, LABEL_WIDTH).into(),
            fit(&or_dash((rate.value)(recent), rate.show), VALUE_WIDTH).bold(),
            fit(&detail, DETAIL_WIDTH).into(),
            format!("{chart:>chart_width$}").fg(rate.color),
        ])
    })
}

/// A character for each value, scaled to the largest. The top level is left out, so that charts do not touch.
fn chart(values: &[Option<f64>]) -> String {
    let largest = values.iter().flatten().fold(f64::MIN_POSITIVE, |largest, &value| largest.max(value));
    let level = |value: f64| LEVELS[(value / largest * (LEVELS.len() - 2) as f64).ceil() as usize];
    values.iter().map(|value| value.map_or(' ', level)).collect()
}

fn wrap(text: &str, width: usize) -> impl Iterator<Item = String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.len() + 1 + word.len() <= width => line.extend([" ", word]),
            _ => lines.push(word.to_owned()),
        }
    }
    lines.into_iter().map(move |line| fit(&line, width))
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use serde_json::json;

    use super::super::history::Sample;
    use super::*;

    /// A history of 40 workers, of which the last is down.
    fn history(text: &str) -> History {
        let pages = json!({"total": 100, "free": 25, "cached": 50, "held": 25});
        let worker = |at| json!({"url": format!("http://10.0.0.{at}:30000"), "pid": at, "healthy": true, "model": text, "pages": pages});
        let workers: Vec<_> = (1..40).map(worker).chain([json!({"url": text, "error": text})]).collect();
        let status = serde_json::from_value(json!({"workers": workers})).unwrap();
        let mut history = History::default();
        history.add(Ok(Sample { at: Instant::now(), status, metrics: Default::default() }));
        history
    }

    fn shown(history: &History, width: usize, height: usize, mut first_worker: usize) -> Vec<String> {
        page("http://router", history, width, height, &mut first_worker).iter().map(Line::to_string).collect()
    }

    #[test]
    fn nothing_overflows_the_screen_and_no_control_character_reaches_it() {
        let text = "\x1b[2J\u{9b}\n模型".repeat(40);
        let mut down = history(&text);
        down.add(Err(anyhow::anyhow!(text.clone())));
        for history in [history(&text), down, History::default()] {
            for (width, height) in [(80, 24), (81, 5), (100, 50), (250, 70)] {
                let lines = shown(&history, width, height, 0);
                assert_eq!(lines.len(), height);
                for line in lines {
                    assert!(Span::raw(&line).width() <= width && !line.contains(char::is_control), "{width}: {line:?}");
                }
            }
            assert_eq!(shown(&history, 0, 1, 0).len(), 1);
        }
    }

    #[test]
    fn a_worker_that_is_down_comes_first_and_the_rest_scroll() {
        let top = shown(&history("gone"), 80, 24, 0);
        assert!(top[0].ends_with("39/40 up") && top[11].contains("down") && top[12].contains("75%"), "{top:#?}");
        let end = shown(&history("gone"), 80, 24, usize::MAX);
        assert!(end[22].contains("10.0.0.39:") && end[23].ends_with("workers 29-40 of 40"), "{end:#?}");
    }

    #[test]
    fn a_request_in_a_handoff_is_counted_once() {
        let status = json!({"workers": [
            {"role": "prefill", "running": 2, "waiting": 1, "waiting_tokens": 90, "rooms": 3},
            {"role": "decode", "requests": 4, "running": 4, "rooms": 3},
        ]});
        let (status, mut history) = (serde_json::from_value(status).unwrap(), History::default());
        history.add(Ok(Sample { at: Instant::now(), status, metrics: Default::default() }));
        let page = shown(&history, 80, 24, 0).join("\n");
        assert!(page.contains(" 1 waiting, with 90 tokens") && page.contains(" 3 running"), "{page}");
    }

    #[test]
    fn a_chart_is_scaled_to_its_peak_and_has_holes_for_outages() {
        assert_eq!(chart(&[Some(0.0), Some(5.0), None, Some(10.0)]), "▁▄ ▇");
        assert_eq!(chart(&[Some(0.0)]), "▁");
    }
}
