//! Output that cannot drive the terminal, and that survives a closed pipe.

use std::io::{self, Write};

use anyhow::Context;

/// The reader of stdout has closed it, as `head` does. That ends a command, but not as a failure.
#[derive(Debug, thiserror::Error)]
#[error("stdout is closed")]
pub struct StdoutClosed;

/// Writes to stdout at once.
pub fn print(text: &str) -> anyhow::Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(escape_controls(text).as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(StdoutClosed.into()),
        result => result.context("cannot write to stdout"),
    }
}

/// Writes to stderr, if there is one.
pub fn note(text: &str) {
    let _ = io::stderr().write_all(escape_controls(text).as_bytes());
}

/// Warns of a flag that lacks the one it requires. clap lets that pass when a third flag excludes the missing one.
pub fn note_ignored(flag: &str, needed: &str) {
    note(&format!("warning: {flag} does nothing without {needed}\n"));
}

/// Shows an error with its causes.
pub fn report(error: &anyhow::Error) {
    note(&format!("error: {error:#}\n"));
}

/// Escapes control characters, except line ends and tabs. The escapes are JSON's, so JSON keeps its meaning.
pub fn escape_controls(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\n' | '\t' => out.push(character),
            '\r' => {}
            _ if character.is_control() => out += &format!("\\u{:04x}", u32::from(character)),
            _ => out.push(character),
        }
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelled_out_and_text_is_kept() {
        assert_eq!(escape_controls("é\t\x1b[2J\u{9b}\x07\r\n"), "é\t\\u001b[2J\\u009b\\u0007\n");
    }

    #[test]
    fn json_keeps_its_meaning() {
        let value = serde_json::json!({"model": "a\r\x1b\x7f\u{9b}"});
        assert_eq!(serde_json::from_str::<serde_json::Value>(&escape_controls(&format!("{value:#}"))).unwrap(), value);
    }
}
