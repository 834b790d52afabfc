//! The counters and histograms of a server's frontend, read from Prometheus text.

use std::collections::BTreeMap;

pub const ENDED: &str = "baton_requests_total";
pub const REPLIES: &str = "baton_http_requests_total";
pub const PROMPT_TOKENS: &str = "baton_prompt_tokens_total";
pub const CACHED_TOKENS: &str = "baton_cached_tokens_total";
pub const OUTPUT_TOKENS: &str = "baton_output_tokens_total";
pub const FIRST_TOKEN: &str = "baton_time_to_first_token_seconds_bucket";
pub const INTER_TOKEN: &str = "baton_inter_token_seconds_bucket";
const NAMES: [&str; 7] = [ENDED, REPLIES, PROMPT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS, FIRST_TOKEN, INTER_TOKEN];

/// Values by name and labels. All are counts, so they can be added and subtracted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metrics(BTreeMap<(&'static str, String), f64>);

impl Metrics {
    pub fn parse(text: &str) -> Self {
        let series = |line: &str| {
            let (series, value) = line.rsplit_once(' ')?;
            let (name, labels) = series.split_once('{').unwrap_or((series, ""));
            let name = NAMES.into_iter().find(|&known| known == name)?;
            Some(((name, labels.to_owned()), value.parse().ok().filter(|value: &f64| value.is_finite())?))
        };
        Self(text.lines().filter_map(series).collect())
    }

    /// `None` if a count has fallen, which means that the server restarted.
    pub fn since(&self, earlier: &Self) -> Option<Self> {
        let mut growth = self.clone();
        for (series, before) in &earlier.0 {
            *growth.0.get_mut(series).filter(|now| **now >= *before)? -= before;
        }
        Some(growth)
    }

    pub fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|(series, value)| *self.0.entry(series.clone()).or_default() += value);
    }

    pub fn total(&self, name: &str) -> f64 {
        self.labelled(name, "")
    }

    /// The sum of the series whose labels contain `label`.
    pub fn labelled(&self, name: &str, label: &str) -> f64 {
        self.series(name).filter(|(labels, _)| labels.contains(label)).fold(0.0, |sum, (_, value)| sum + value)
    }

    /// Interpolated within its bucket, as Prometheus does. `None` if the histogram is empty.
    pub fn quantile(&self, name: &str, share: f64) -> Option<f64> {
        let bound = |labels: &str| labels.split_once("le=\"")?.1.split('"').next()?.parse::<f64>().ok();
        let mut buckets: Vec<_> =
            self.series(name).filter_map(|(labels, count)| Some((bound(labels)?, count))).collect();
        buckets.sort_by(|a, b| a.0.total_cmp(&b.0));
        let rank = share * buckets.last().map(|&(_, all)| all).filter(|&all| all > 0.0)?;
        let at = buckets.iter().position(|&(_, count)| count >= rank)?;
        let ((low, below), (high, count)) = (at.checked_sub(1).map_or((0.0, 0.0), |at| buckets[at]), buckets[at]);
        Some(if high.is_finite() { low + (high - low) * (rank - below) / (count - below) } else { low })
    }

    fn series(&self, name: &str) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().filter(move |((of, _), _)| *of == name).map(|((_, labels), &value)| (labels.as_str(), value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gaps([two, ten, all]: [u32; 3]) -> Metrics {
        let line = |bound, count| format!("{INTER_TOKEN}{{le=\"{bound}\"}} {count}\n");
        Metrics::parse(&[line("2", two), line("10", ten), line("+Inf", all)].concat())
    }

    #[test]
    fn a_quantile_is_of_what_was_added_since_the_earlier_reading() {
        let growth = gaps([102, 108, 110]).since(&gaps([100, 100, 100])).unwrap();
        assert_eq!([0.1, 0.5, 0.99].map(|share| growth.quantile(INTER_TOKEN, share)), [1.0, 6.0, 10.0].map(Some));
        assert_eq!(gaps([0, 0, 0]).quantile(INTER_TOKEN, 0.5), None);
    }

    #[test]
    fn a_count_that_fell_or_vanished_is_a_restart() {
        assert_eq!(gaps([1, 9, 9]).since(&gaps([2, 2, 2])), None);
        assert_eq!(Metrics::default().since(&gaps([2, 2, 2])), None);
    }
}
