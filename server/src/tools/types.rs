//! The JSON types that a schema allows.

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};

/// A schema that is deeper or larger than this is taken to allow every type.
const MAX_DEPTH: usize = 16;
const MAX_STEPS: usize = 1024;

/// A set of JSON types.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Types(u8);

impl Types {
    pub const NONE: Self = Self(0);
    pub const STRING: Self = Self(1);
    pub const NULL: Self = Self(2);
    pub const BOOLEAN: Self = Self(4);
    const INTEGER: Self = Self(8);
    const FRACTION: Self = Self(16);
    pub const NUMBER: Self = Self::INTEGER.or(Self::FRACTION);
    pub const ARRAY: Self = Self(32);
    pub const OBJECT: Self = Self(64);
    pub const ALL: Self = Self(127);
    const NAMES: [(&str, Self); 7] = [
        ("string", Self::STRING),
        ("null", Self::NULL),
        ("boolean", Self::BOOLEAN),
        ("integer", Self::INTEGER),
        ("number", Self::NUMBER),
        ("array", Self::ARRAY),
        ("object", Self::OBJECT),
    ];

    pub const fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Whether it has any of `other`.
    pub fn has(self, other: Self) -> bool {
        self.and(other) != Self::NONE
    }

    /// The types as a schema's `type` lists them.
    pub fn names(self) -> Vec<&'static str> {
        Self::NAMES.into_iter().filter(|&(_, types)| self.and(types) == types).map(|(name, _)| name).collect()
    }

    /// The type of the JSON that begins with `first`, if that is an array or an object.
    pub fn of_container(first: char) -> Self {
        match first {
            '[' => Self::ARRAY,
            '{' => Self::OBJECT,
            _ => Self::NONE,
        }
    }

    /// The type of valid JSON. A string has none, because its quotes would be part of a bare value.
    pub fn of_json(json: &str) -> Self {
        match json.chars().next().unwrap_or_default() {
            'n' => Self::NULL,
            't' | 'f' => Self::BOOLEAN,
            '-' | '0'..='9' if json.contains(['.', 'e', 'E']) => Self::FRACTION,
            '-' | '0'..='9' => Self::INTEGER,
            first => Self::of_container(first),
        }
    }

    /// At least the types of the values that meet `schema`, whose references start from `root`.
    pub fn of(root: &Value, schema: &Value) -> Self {
        TypeFinder { root, steps: MAX_STEPS }.types(schema, 0)
    }

    /// The types of the parameter `key` of a tool whose schema is `root`.
    pub fn of_parameter(root: &Value, key: &str) -> Self {
        let (mut schemas, mut next) = (vec![root], 0);
        while let Some(&schema) = schemas.get(next).filter(|_| next < 4 * MAX_DEPTH) {
            let branches = ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|keyword| schema[keyword].as_array());
            schemas.extend(referenced(root, schema).into_iter().chain(branches.flatten().take(MAX_DEPTH)));
            next += 1;
        }
        let listed = schemas.iter().filter_map(|schema| schema["properties"].get(key));
        let other = || schemas.iter().find_map(|schema| schema.get("additionalProperties").filter(|it| it.is_object()));
        let types = listed.map(|schema| Self::of(root, schema)).reduce(Self::or);
        types.or_else(|| other().map(|schema| Self::of(root, schema))).unwrap_or(Self::ALL)
    }
}

/// The target of a schema's `$ref`, if that is a JSON pointer from `root`.
pub(crate) fn referenced<'a>(root: &'a Value, schema: &Value) -> Option<&'a Value> {
    root.pointer(&percent_decode_str(schema["$ref"].as_str()?.strip_prefix('#')?).decode_utf8_lossy())
}

struct TypeFinder<'a> {
    root: &'a Value,
    steps: usize,
}

impl TypeFinder<'_> {
    fn types(&mut self, schema: &Value, depth: usize) -> Types {
        if *schema == false || depth == MAX_DEPTH {
            return if *schema == false { Types::NONE } else { Types::ALL };
        }
        let mut types = Types::ALL;
        if let Some(names) = self.items(&schema["type"]) {
            let named = |name: &Value| Types::NAMES.into_iter().find(|it| *name == it.0).map_or(Types::ALL, |it| it.1);
            types = names.iter().map(named).fold(Types::NONE, Types::or);
        }
        for values in [schema.get("const").map(std::slice::from_ref), self.items(&schema["enum"])].into_iter().flatten()
        {
            types = types.and(values.iter().map(type_of).fold(Types::NONE, Types::or));
        }
        for keyword in ["anyOf", "oneOf"] {
            if let Some(branches) = self.items(&schema[keyword]) {
                let each = branches.iter().map(|branch| self.types(branch, depth + 1));
                types = types.and(each.fold(Types::NONE, Types::or));
            }
        }
        let target = referenced(self.root, schema).filter(|_| self.steps > 0);
        self.steps -= usize::from(target.is_some());
        let parts = self.items(&schema["allOf"]).into_iter().flatten().chain(target);
        parts.map(|part| self.types(part, depth + 1)).fold(types, Types::and)
    }

    /// A keyword's list, or its one value. Returns `None` if it is absent, or longer than the steps that are left.
    fn items<'v>(&mut self, value: &'v Value) -> Option<&'v [Value]> {
        let items = match value {
            Value::Null => return None,
            Value::Array(items) => items.as_slice(),
            one => std::slice::from_ref(one),
        };
        self.steps = self.steps.checked_sub(items.len())?;
        Some(items)
    }
}

fn type_of(value: &Value) -> Types {
    match value {
        Value::Null => Types::NULL,
        Value::Bool(_) => Types::BOOLEAN,
        Value::Number(_) => Types::NUMBER,
        Value::String(_) => Types::STRING,
        Value::Array(_) => Types::ARRAY,
        Value::Object(_) => Types::OBJECT,
    }
}

/// Adds the names that a schema requires to its `properties`, so that `additionalProperties` does not bar them.
pub(crate) fn list_required(schema: &mut Map<String, Value>) {
    let required = schema.get("required").and_then(Value::as_array).cloned().unwrap_or_default();
    for name in required.iter().filter_map(Value::as_str) {
        if let Value::Object(properties) = schema.entry("properties").or_insert(Map::new().into()) {
            properties.entry(name).or_insert(Map::new().into());
        }
    }
}
