//! The lists of modules in a `quantization_config`. They serve only to tell a model's size before it is downloaded.

use std::collections::HashSet;

use fancy_regex::{Regex, RegexBuilder};

use super::in_text_model;

const MAX_PATTERN_BYTES: usize = 1 << 10;
const MAX_BACKTRACKS: usize = 10_000;

#[derive(Clone, Debug, Default)]
pub(super) struct Modules {
    pub has_all: bool,
    names: HashSet<String>,
    patterns: Vec<String>,
}

impl Modules {
    pub fn all() -> Self {
        Self { has_all: true, ..Self::default() }
    }

    /// Each entry is the class `Linear`, some consecutive parts of a name, a glob, or `re:` and a regex.
    pub fn new(entries: impl IntoIterator<Item = String>) -> Self {
        let mut modules = Self::default();
        for entry in entries {
            if let Some(regex) = entry.strip_prefix("re:") {
                modules.patterns.push(regex.to_owned());
            } else if entry.contains('*') {
                modules.patterns.push(fancy_regex::escape(&in_text_model(entry)).replace(r"\*", ".*"));
            } else {
                modules.has_all |= entry == "Linear";
                modules.names.insert(in_text_model(entry));
            }
        }
        modules
    }

    /// A test of whether it has a module. It uses only its first `most` patterns, and none that is too long or is invalid.
    pub fn matcher(&self, most: usize) -> impl Fn(&str) -> bool {
        let compile = |pattern| RegexBuilder::new(&format!("^(?:{pattern})")).backtrack_limit(MAX_BACKTRACKS).build();
        let patterns = self.patterns.iter().filter(|pattern| pattern.len() <= MAX_PATTERN_BYTES).take(most);
        let regexes: Vec<Regex> = patterns.flat_map(compile).collect();
        move |module| {
            let dots = || module.match_indices('.').map(|(at, _)| at);
            let is_named_from = |start: usize| {
                dots().chain([module.len()]).any(|end| start < end && self.names.contains(&module[start..end]))
            };
            self.has_all
                || dots().map(|at| at + 1).chain([0]).any(is_named_from)
                || regexes.iter().any(|regex| regex.is_match(module).unwrap_or(false))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_packages_way_to_name_modules_is_understood() {
        let module = "model.layers.12.mlp.gate_proj";
        let has = |entry: &str| Modules::new([entry.to_owned()]).matcher(1)(module);
        for entry in ["Linear", "mlp", "model.language_model.layers.12", "model.layers.*.mlp", "re:.*(?<!up)_proj$"] {
            assert!(has(entry), "{entry}");
        }
        for entry in ["mlp.gate", "model.layers.1", "model.layers.*.self_attn*", "re:.*gate$", "re:mlp", "re:("] {
            assert!(!has(entry), "{entry}");
        }
    }
}
