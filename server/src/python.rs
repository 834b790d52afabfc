//! Values as Python writes them, because a prompt must have the bytes that transformers would give it.

use std::fmt::Write;

use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Error, ErrorKind, Value};

/// Past this, an indent is surely a mistake, and would cost memory.
const MAX_INDENT: usize = 64;

/// The options of `json.dumps`, or `repr`.
struct Style {
    is_json: bool,
    ascii_only: bool,
    sort_keys: bool,
    indent: Option<String>,
    /// The separators after an item and after a key.
    separators: [String; 2],
}

impl Style {
    fn plain(is_json: bool) -> Self {
        Self { is_json, ascii_only: false, sort_keys: false, indent: None, separators: [", ".into(), ": ".into()] }
    }

    fn text(&self, value: &Value) -> String {
        let mut out = String::new();
        self.write(value, 0, &mut out);
        out
    }

    fn write(&self, value: &Value, depth: usize, out: &mut String) {
        match value.kind() {
            ValueKind::String if self.is_json => self.json_string(value.as_str().unwrap_or_default(), out),
            ValueKind::String => python_string(value.as_str().unwrap_or_default(), out),
            ValueKind::Number if !value.is_integer() => {
                *out += &float(f64::try_from(value.clone()).unwrap_or(f64::NAN))
            }
            ValueKind::None | ValueKind::Undefined if self.is_json => *out += "null",
            ValueKind::Bool if self.is_json => *out += if value.is_true() { "true" } else { "false" },
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.write_items(value, depth, out),
            _ => _ = write!(out, "{value}"),
        }
    }

    fn write_items(&self, value: &Value, depth: usize, out: &mut String) {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter().into_iter().flatten().collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        let new_line =
            |depth, out: &mut String| out.extend(self.indent.iter().map(|it| format!("\n{}", it.repeat(depth))));
        out.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            *out += if index == 0 { "" } else { &self.separators[0] };
            new_line(depth + 1, out);
            if is_map {
                self.write(&if self.is_json { item.to_string().into() } else { item.clone() }, depth, out);
                *out += &self.separators[1];
            }
            self.write(&if is_map { value.get_item(item).unwrap_or_default() } else { item.clone() }, depth + 1, out);
        }
        if !items.is_empty() {
            new_line(depth, out);
        }
        out.push(if is_map { '}' } else { ']' });
    }

    fn json_string(&self, text: &str, out: &mut String) {
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ascii_only && character > '~' {
                character.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(out, "\\u{unit:04x}"));
            } else {
                out.push(character);
            }
        }
    }
}

fn python_string(text: &str, out: &mut String) {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    out.push(quote);
    for character in text.chars() {
        // Rust escapes what Python does, and also marks that combine, unless they follow another character.
        let is_printable = matches!(character, '\'' | '"') || format!(" {character}").escape_debug().count() == 2;
        let _ = match (character, u32::from(character)) {
            ('\n' | '\r' | '\t' | '\\', _) => write!(out, "{}", character.escape_default()),
            _ if character == quote => write!(out, "\\{quote}"),
            _ if is_printable => out.write_char(character),
            (_, code @ ..0x100) => write!(out, "\\x{code:02x}"),
            (_, code @ ..0x10000) => write!(out, "\\u{code:04x}"),
            (_, code) => write!(out, "\\U{code:08x}"),
        };
    }
    out.push(quote);
}

/// A float as Python writes it. Rust changes to an exponent at the same sizes, but writes it with no plus and no
/// padding.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

/// `str(value)`.
pub(crate) fn string(value: &Value) -> String {
    value.as_str().map_or_else(|| Style::plain(false).text(value), str::to_owned)
}

/// To Jinja, strings and dictionaries are sequences too, and none is not iterable.
pub(crate) fn is_iterable(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), String | Seq | Map | Iterable | Undefined)
}

/// `json.dumps(value, ensure_ascii=False)`.
pub(crate) fn spaced_json(value: &serde_json::Value) -> String {
    Style::plain(true).text(&Value::from(Serde(value)))
}

/// The filter that transformers puts in place of Jinja's: it keeps the order of keys, and escapes no HTML.
pub(crate) fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let mut style = Style::plain(true);
    style.ascii_only = ensure_ascii.or(options.get("ensure_ascii")?).unwrap_or(false);
    style.sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    if let Some(indent) = options.get::<Option<Value>>("indent")? {
        let spaces = || " ".repeat(indent.as_usize().unwrap_or(0).min(MAX_INDENT));
        style.indent = Some(indent.as_str().map_or_else(spaces, str::to_owned));
        style.separators[0] = ",".into();
    }
    if let Some(separators) = options.get::<Option<Vec<String>>>("separators")? {
        let wrong = |_| Error::new(ErrorKind::InvalidOperation, "tojson takes two separators");
        style.separators = separators.try_into().map_err(wrong)?;
    }
    options.assert_all_used()?;
    Ok(style.text(value))
}

/// Jinja's `indent`. MiniJinja's drops a last line end, and takes no text as its width.
pub(crate) fn indent(
    text: &str,
    width: Option<Value>,
    first: Option<bool>,
    blank: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    let width = width.or(options.get("width")?).unwrap_or(Value::from(4));
    let (first, blank) = (first.or(options.get("first")?) == Some(true), blank.or(options.get("blank")?) == Some(true));
    options.assert_all_used()?;
    let spaces = " ".repeat(width.as_usize().unwrap_or(0).min(MAX_INDENT));
    let indent = width.as_str().map_or(&*spaces, |text| &text[..text.floor_char_boundary(MAX_INDENT)]);
    // These end a line for Python's `splitlines`.
    let line_ends = ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];
    let mut out = String::new();
    for (index, line) in format!("{text}\n").replace("\r\n", "\n").split_terminator(line_ends).enumerate() {
        let is_indented = if index == 0 { first } else { blank || !line.is_empty() };
        out.extend([if index == 0 { "" } else { "\n" }, if is_indented { indent } else { "" }, line]);
    }
    Ok(out)
}
