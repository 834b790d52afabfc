//! Fits text from a server into a cell of the screen.

use ratatui::text::Span;

use crate::table::one_line;
use crate::terminal::escape_controls;

/// `text` with its control characters escaped, cut or padded to exactly `width` cells.
pub fn fit(text: &str, width: usize) -> String {
    let cells = |text: &str| Span::raw(text).width();
    // The limit bounds the work for a very long text.
    let mut text: String = escape_controls(&one_line(text)).chars().take(2 * width + 1).collect();
    if cells(&text) > width {
        while cells(&text) >= width && text.pop().is_some() {}
        text.extend((width > 0).then_some('…'));
    }
    let padding = " ".repeat(width.saturating_sub(cells(&text)));
    text + &padding
}
