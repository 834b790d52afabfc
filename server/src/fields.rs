//! A JSON object, read a field at a time, so that every error names its field and unknown fields cost no memory.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use baton_budget::job::{self, Work};
use baton_request::Failure;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Number, Value};

const MAX_DEPTH: usize = 64;
const MAX_VALUES: usize = 1 << 20;
/// The limit for a field that is parsed into a tree, where a value costs some twenty times what a token id does.
const MAX_TREE_VALUES: usize = 1 << 16;
/// Roughly what a field, or a value in a tree, takes in memory.
const VALUE_BYTES: usize = 128;

/// The fields that have not been read yet. A null field is the same as an absent one.
#[derive(Clone, Default)]
pub(crate) struct Fields<'a>(BTreeMap<String, &'a RawValue>);

impl<'a> Fields<'a> {
    pub fn of_body(body: &'a [u8]) -> Result<Self, Failure> {
        let body = baton_text::skip_utf8_bom(body);
        check_size(body, MAX_VALUES).map_err(|why| Failure::invalid("", format!("the body {why}")))?;
        let map = serde_json::from_slice(body).map_err(|error| {
            // Such an error would quote a body that was encoded twice, with its salt.
            let cause = if error.is_data() { "it is a value of another type".to_owned() } else { error.to_string() };
            Failure::invalid("", format!("the body is not a valid JSON object: {cause}"))
        })?;
        Self::of_map(map)
    }

    /// The fields of `raw`, which is the value of `name` or an item in it.
    pub fn of_value(name: &str, raw: &'a RawValue) -> Result<Self, Failure> {
        Self::of_map(parse::<Option<_>>(name, raw)?.unwrap_or_default())
    }

    fn of_map(mut map: BTreeMap<String, &'a RawValue>) -> Result<Self, Failure> {
        map.retain(|_, raw| raw.get() != "null");
        job::reserve(map.len() * VALUE_BYTES).map(|()| Self(map))
    }

    /// Adds or replaces a field.
    pub fn set(&mut self, name: &str, raw: &'a RawValue) {
        self.0.insert(name.to_owned(), raw);
    }

    /// The JSON text of a field, which stays unread.
    pub fn peek(&self, name: &str) -> Option<&'a str> {
        self.0.get(name).map(|raw| raw.get())
    }

    pub fn get<T: Deserialize<'a>>(&mut self, name: &str) -> Result<Option<T>, Failure> {
        self.0.remove(name).map(|raw| parse(name, raw)).transpose()
    }

    /// A boolean, which is false if it is absent.
    pub fn flag(&mut self, name: &str) -> Result<bool, Failure> {
        Ok(self.get(name)?.unwrap_or(false))
    }

    /// A whole number, which may be written as `40.0`.
    pub fn integer<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, Failure>
    where
        T: TryFrom<i128> + PartialOrd + std::fmt::Display,
    {
        let Some(number) = self.get::<Number>(name)? else { return Ok(None) };
        let whole = number.as_i128().or(number.as_f64().filter(|x| x.fract() == 0.0).map(|x| x as i128));
        whole.and_then(|x| T::try_from(x).ok()).filter(|x| range.contains(x)).map(Some).ok_or_else(|| {
            let (low, high) = range.into_inner();
            Failure::invalid(name, format!("{name} must be a whole number from {low} to {high}, but it is {number}"))
        })
    }

    /// A list, or one item standing for a list of one. Empty if it is absent.
    pub fn list<T: Deserialize<'a>>(&mut self, name: &str, most: usize) -> Result<Vec<T>, Failure> {
        if !self.peek(name).is_some_and(|json| json.starts_with('[')) {
            return Ok(self.get(name)?.into_iter().collect());
        }
        let items: Vec<&RawValue> = self.get(name)?.unwrap_or_default();
        at_most(name, items.len(), most, "items")?;
        items.into_iter().map(|raw| parse(name, raw)).collect()
    }

    /// A value of any shape.
    pub fn tree(&mut self, name: &str) -> Result<Option<Value>, Failure> {
        self.0.remove(name).map(|raw| parse_tree(name, raw.get())).transpose()
    }

    pub fn object(&mut self, name: &str) -> Result<Self, Failure> {
        self.0.remove(name).map_or(Ok(Self::default()), |raw| Self::of_value(name, raw))
    }

    /// Refuses features that we lack, unless they are switched off or empty.
    pub fn refuse(&mut self, names: &[&str]) -> Result<(), Failure> {
        for name in names {
            let Some(raw) = self.0.remove(*name) else { continue };
            let bare: String = raw.get().chars().filter(|c| !c.is_ascii_whitespace()).take(6).collect();
            if !matches!(bare.as_str(), "false" | "\"\"" | "[]" | "{}") {
                return Err(unsupported(name, name));
            }
        }
        Ok(())
    }

    /// Refuses any field of the object `name` that has not been read.
    pub fn refuse_unknown(self, name: &str) -> Result<(), Failure> {
        match self.0.keys().next().map(|key| shorten(key)) {
            Some(key) => Err(Failure::invalid(name, format!("{name} has no field {key:?}"))),
            None => Ok(()),
        }
    }
}

/// A value of any shape, from JSON that is in the field `name`.
pub(crate) fn parse_tree(name: &str, json: &str) -> Result<Value, Failure> {
    let values = check_size(json.as_bytes(), MAX_TREE_VALUES);
    let bytes = json.len() + VALUE_BYTES * values.map_err(|why| Failure::invalid(name, format!("{name} {why}")))?;
    job::reserve(bytes)?;
    job::checkpoint(Work::json(bytes))?;
    parse_text(name, json)
}

pub(crate) fn unsupported(name: &str, what: &str) -> Failure {
    Failure::invalid(name, format!("{what} is not supported"))
}

pub(crate) fn at_most(name: &str, count: usize, most: usize, unit: &str) -> Result<(), Failure> {
    if count <= most {
        return Ok(());
    }
    Err(Failure::invalid(name, format!("{name} has {count} {unit}, but the limit is {most}")))
}

/// The start of a text that came from the client, to quote in a message.
pub(crate) fn shorten(text: &str) -> &str {
    &text[..text.floor_char_boundary(200)]
}

fn parse<'a, T: Deserialize<'a>>(name: &str, raw: &'a RawValue) -> Result<T, Failure> {
    parse_text(name, raw.get())
}

fn parse_text<'a, T: Deserialize<'a>>(name: &str, json: &'a str) -> Result<T, Failure> {
    serde_json::from_str(json).map_err(|error| {
        // The position is within the field, so it would mislead.
        let text = error.to_string();
        let cause = text.rsplit_once(" at line ").map_or(text.as_str(), |(cause, _)| cause);
        Failure::invalid(name, format!("{name} is not valid: {}", shorten(cause)))
    })
}

/// Bounds what a parser would build from `json`, without building it. Gives the number of values.
fn check_size(json: &[u8], most_values: usize) -> Result<usize, String> {
    let (mut depth, mut values, mut quoted) = (0_usize, 0, false);
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match (quoted, byte) {
            (_, b'"') => quoted = !quoted,
            (true, b'\\') => drop(bytes.next()),
            (false, b'[' | b'{') => (depth, values) = (depth + 1, values + 1),
            (false, b']' | b'}') => depth = depth.saturating_sub(1),
            (false, b',') => values += 1,
            _ => {}
        }
        if depth > MAX_DEPTH {
            return Err(format!("is nested more than {MAX_DEPTH} deep"));
        }
        if values > most_values {
            return Err(format!("has more than {most_values} JSON values"));
        }
    }
    Ok(values)
}
