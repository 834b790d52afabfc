//! Tables in plain text.

use std::ops::Range;

/// Lines up `rows` under `headings`.
pub fn columns<const N: usize>(
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
    right_aligned: Range<usize>,
) -> String {
    let rows: Vec<_> = std::iter::once(headings.map(str::to_owned)).chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let mut text = String::new();
    for row in &rows {
        for (column, (cell, width)) in row.iter().zip(widths).enumerate() {
            let padding = " ".repeat(width - cell.chars().count());
            text.extend(if right_aligned.contains(&column) { [&padding, cell, "  "] } else { [cell, &padding, "  "] });
        }
        text.truncate(text.trim_end().len());
        text.push('\n');
    }
    text
}

pub fn one_line(text: &str) -> String {
    text.replace(['\n', '\t'], " ")
}
