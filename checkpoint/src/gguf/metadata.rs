//! The keys and values in a file's header. A value stays as bytes until it is asked for.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::cursor::Cursor;
use crate::error::{CheckpointError, Result};

const FLOAT32: u32 = 6;
const BOOL: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;
/// The largest vocabulary that a config may have.
const MAX_ITEMS: usize = 1 << 22;
/// The most items in a list of settings, which has one for each layer.
const MAX_SETTINGS: usize = 1 << 12;

#[derive(Debug)]
pub(super) struct Metadata {
    pub path: PathBuf,
    fields: BTreeMap<String, Field>,
}

#[derive(Debug)]
struct Field {
    /// The type of the value, or of an array's items.
    kind: u32,
    /// How many items an array has.
    count: Option<usize>,
    bytes: Bytes,
}

impl Metadata {
    /// Reads `count` keys from `cursor`, which is over `header`.
    pub fn read(cursor: &mut Cursor, header: &Bytes, count: usize) -> Result<Self> {
        let mut fields = BTreeMap::new();
        for _ in 0..count {
            let (key, kind) = (cursor.name()?, cursor.u32()?);
            let (kind, count) = match kind {
                ARRAY => (cursor.u32()?, Some(cursor.count("items in an array", MAX_ITEMS)?)),
                _ => (kind, None),
            };
            let (start, items) = (cursor.at, count.unwrap_or(1));
            match kind {
                0 | 1 | BOOL => _ = cursor.take(items)?,
                2 | 3 => _ = cursor.take(2 * items)?,
                4..=FLOAT32 => _ = cursor.take(4 * items)?,
                10..=12 => _ = cursor.take(8 * items)?,
                STRING => (0..items).try_for_each(|_| cursor.string().map(drop))?,
                _ => return Err(cursor.invalid(format!("the key {key:?} has values of the unknown type {kind}"))),
            }
            if fields.insert(key.to_owned(), Field { kind, count, bytes: header.slice(start..cursor.at) }).is_some() {
                return Err(cursor.invalid(format!("it has the key {key:?} twice")));
            }
        }
        Ok(Self { path: cursor.path.to_owned(), fields })
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.fields.keys().map(String::as_str)
    }

    /// The value of `key`, if it has one. It is a setting, or a short list of them.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(field) = self.fields.get(key) else { return Ok(None) };
        let mut cursor = field.cursor(&self.path);
        let value = match field.count {
            None => item(&mut cursor, field.kind)?,
            Some(count @ ..=MAX_SETTINGS) => {
                (0..count).map(|_| item(&mut cursor, field.kind)).collect::<Result<_>>()?
            }
            Some(count) => return Err(self.invalid(format!("{key} has {count} items"))),
        };
        T::deserialize(value).map(Some).map_err(|error| self.invalid(format!("{key}: {error}")))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.invalid(format!("{key} is missing")))
    }

    /// The texts in the array `key`. It has none if it is absent.
    pub fn strings(&self, key: &str) -> Result<Vec<&str>> {
        self.items(key, "UTF-8 strings", |cursor, kind| {
            Ok(if kind == STRING { str::from_utf8(cursor.string()?).ok() } else { None })
        })
    }

    /// The same for numbers.
    pub fn numbers(&self, key: &str) -> Result<Vec<f32>> {
        self.items(key, "numbers", |cursor, kind| {
            Ok(match kind {
                FLOAT32 => Some(f32::from_le_bytes(cursor.array()?)),
                _ => item(cursor, kind)?.as_f64().map(|number| number as f32),
            })
        })
    }

    fn items<'a, T>(
        &'a self,
        key: &str,
        what: &str,
        read: impl Fn(&mut Cursor<'a>, u32) -> Result<Option<T>>,
    ) -> Result<Vec<T>> {
        let Some(field) = self.fields.get(key) else { return Ok(Vec::new()) };
        let (mut cursor, wrong) = (field.cursor(&self.path), || self.invalid(format!("{key} is not a list of {what}")));
        (0..field.count.ok_or_else(wrong)?).map(|_| read(&mut cursor, field.kind)?.ok_or_else(wrong)).collect()
    }

    /// An error that names the file.
    pub fn invalid(&self, problem: impl ToString) -> CheckpointError {
        CheckpointError::invalid(&self.path, problem)
    }
}

impl Field {
    fn cursor<'a>(&'a self, path: &'a Path) -> Cursor<'a> {
        Cursor { path, bytes: &self.bytes, at: 0 }
    }
}

fn item(cursor: &mut Cursor, kind: u32) -> Result<Value> {
    // JSON has no NaN or infinity, and a null would read as an absent key.
    let float = |value: f64| if value.is_finite() { Value::from(value) } else { value.to_string().into() };
    Ok(match kind {
        0 => u8::from_le_bytes(cursor.array()?).into(),
        1 => i8::from_le_bytes(cursor.array()?).into(),
        2 => u16::from_le_bytes(cursor.array()?).into(),
        3 => i16::from_le_bytes(cursor.array()?).into(),
        4 => cursor.u32()?.into(),
        5 => i32::from_le_bytes(cursor.array()?).into(),
        // The shortest decimal that gives this f32 is the number that the model's config had.
        FLOAT32 => float(f32::from_le_bytes(cursor.array()?).to_string().parse().expect("it is a float")),
        BOOL => (cursor.array()? != [0]).into(),
        STRING => String::from_utf8_lossy(cursor.string()?).into(),
        10 => cursor.u64()?.into(),
        11 => i64::from_le_bytes(cursor.array()?).into(),
        _ => float(f64::from_le_bytes(cursor.array()?)),
    })
}
