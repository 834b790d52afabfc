//! Mooncake's traces.

use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use serde::Deserialize;

/// The tokens that each hash id stands for.
pub const BLOCK_TOKENS: usize = 512;
/// A year.
const MAX_SPAN_MS: f64 = 3.2e10;

#[derive(Debug, Deserialize, PartialEq)]
pub struct Entry {
    /// Milliseconds; once read, since the first request.
    pub timestamp: f64,
    pub input_length: u32,
    pub output_length: u32,
    pub hash_ids: Vec<u64>,
}

/// The first `count` requests, or all, in order of time.
pub fn read(path: &Path, count: Option<usize>) -> anyhow::Result<Vec<Entry>> {
    let entries = text_of(path).and_then(|text| parse(&text, count));
    entries.with_context(|| format!("cannot use the trace {}", path.display()))
}

fn text_of(path: &Path) -> anyhow::Result<String> {
    baton_text::decode(&std::fs::read(path)?).context("it is not UTF-8 text")
}

fn parse(text: &str, count: Option<usize>) -> anyhow::Result<Vec<Entry>> {
    let lines = baton_text::lines(text).map(str::trim).zip(1..);
    let lines = lines.filter(|(line, _)| !line.is_empty()).take(count.unwrap_or(usize::MAX));
    let entries = lines.map(|(line, number): (_, usize)| entry(line).with_context(|| format!("line {number}")));
    let mut entries = entries.collect::<anyhow::Result<Vec<_>>>()?;
    ensure!(!entries.is_empty(), "it has no requests");
    ensure!(
        count.is_none_or(|count| count == entries.len()),
        "it has only {} requests; lower --requests",
        entries.len()
    );
    entries.sort_by(|a, b| a.timestamp.total_cmp(&b.timestamp));
    let (first, last) = (entries[0].timestamp, entries[entries.len() - 1].timestamp);
    ensure!(last - first <= MAX_SPAN_MS, "its timestamps span over a year; they must be milliseconds");
    entries.iter_mut().for_each(|entry| entry.timestamp -= first);
    Ok(entries)
}

fn entry(line: &str) -> anyhow::Result<Entry> {
    let entry: Entry = serde_json::from_str(line).map_err(|error| {
        let problem = error.to_string().replace(" line 1 ", " ");
        anyhow!("{problem}; each line must be an object with timestamp, input_length, output_length and hash_ids")
    })?;
    let (tokens, blocks) = (entry.input_length as usize, entry.hash_ids.len());
    ensure!(tokens > 0, "input_length is 0");
    ensure!(
        tokens <= blocks * BLOCK_TOKENS,
        "{blocks} hash_ids of {BLOCK_TOKENS} tokens do not cover an input_length of {tokens}"
    );
    Ok(entry)
}

#[cfg(test)]
mod tests {
    use super::*;

    const EARLY: &str = r#"{"timestamp": 1000, "input_length": 600, "output_length": 9, "hash_ids": [0, 1]}"#;
    const LATE: &str = r#"{"timestamp": 1250, "input_length": 5, "output_length": 1, "hash_ids": [0]}"#;

    #[test]
    fn a_trace_reads_the_same_however_it_was_saved() {
        let clean = parse(&format!("{EARLY}\n{LATE}\n"), None).unwrap();
        assert_eq!(
            clean.iter().map(|entry| (entry.timestamp, entry.input_length)).collect::<Vec<_>>(),
            [(0.0, 600), (250.0, 5)]
        );
        for text in [format!("\u{feff}{EARLY}\r\n\r\n \t\r\n{LATE}"), format!("\n{LATE} \n\u{feff}{EARLY}\n\n")] {
            assert_eq!(parse(&text, Some(2)).unwrap(), clean);
        }
    }

    #[test]
    fn a_trace_in_utf16_is_the_same_trace() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let bytes: Vec<u8> = format!("\u{feff}{EARLY}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
        std::fs::write(file.path(), bytes).unwrap();
        assert_eq!(read(file.path(), None).unwrap(), parse(EARLY, None).unwrap());
    }

    #[test]
    fn a_bad_trace_is_refused_with_the_line_and_the_cause() {
        for (text, count, expected) in [
            (format!("{EARLY}\n\n{{\"timestamp\": 1}}"), None, "line 3: missing field `input_length`"),
            (EARLY.replace("600", "1025"), None, "line 1: 2 hash_ids of 512 tokens do not cover"),
            (EARLY.to_owned(), Some(2), "it has only 1 requests"),
            (format!("{EARLY}\n{}", LATE.replace("1250", "1e30")), None, "its timestamps span"),
            ("\n".to_owned(), None, "it has no requests"),
        ] {
            let error = format!("{:#}", parse(&text, count).unwrap_err());
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
