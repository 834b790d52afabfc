//! `--config FILE`: flags in a YAML file, as SGLang has it. The command line and the environment override the file.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use serde::Deserializer as _;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde_norway::{Deserializer, Mapping, Value};

/// The flag's name.
pub const CONFIG: &str = "config";
const MAX_BYTES: u64 = 1 << 20;

/// The flag, for a command that is parsed by [`matches_with_config`].
pub fn config_flag() -> Arg {
    let help = "A YAML file of flags, such as `page-size: 32`. The command line and the environment override it";
    Arg::new(CONFIG).long(CONFIG).value_name("FILE").value_parser(value_parser!(PathBuf)).help(help)
}

/// Parses this process's arguments and those in its `--config` file. On an error it exits, as clap does.
pub fn matches_with_config(command: Command) -> ArgMatches {
    match with_config(&command, std::env::args_os().collect()) {
        Ok(words) => command.get_matches_from(words),
        Err(error) => clap::Error::raw(ErrorKind::InvalidValue, format!("{error:#}\n")).exit(),
    }
}

/// The same, straight into a command's own type.
pub fn parse_with_config<T: clap::Parser>() -> T {
    T::from_arg_matches(&matches_with_config(T::command())).unwrap_or_else(|error| error.exit())
}

/// `words`, with the file's flags ahead of the others.
fn with_config(command: &Command, mut words: Vec<OsString>) -> anyhow::Result<Vec<OsString>> {
    // The file may have flags that are required, so errors wait for the second pass.
    let Ok(given) = command.clone().ignore_errors(true).try_get_matches_from(&words) else { return Ok(words) };
    let inner = given.subcommand().and_then(|(name, given)| Some((command.find_subcommand(name)?, given, 2)));
    let (command, given, start) = inner.unwrap_or((command, &given, 1));
    if let Ok(Some(path)) = given.try_get_one::<PathBuf>(CONFIG) {
        let flags = read(path).and_then(|settings| flags(settings, command, given));
        words.splice(start..start, flags.with_context(|| format!("cannot use --config {path:?}"))?);
    }
    Ok(words)
}

fn read(path: &Path) -> anyhow::Result<Value> {
    let file = path.metadata()?;
    // Each rank of a worker reads it, which a pipe would not allow.
    ensure!(file.is_file(), "it is not a regular file");
    ensure!(file.len() <= MAX_BYTES, "it is larger than {} MiB", MAX_BYTES >> 20);
    let text = baton_text::decode(&std::fs::read(path)?).context("it is not UTF-8 text")?;
    let mut settings: Value = serde_norway::from_str(&text).map_err(|error| match error.location() {
        // The library's message would quote the number, which may be a key.
        Some(at) if error.to_string().contains("invalid type: integer") => {
            anyhow!("line {}: put so long a number in quotes", at.line())
        }
        _ => error.into(),
    })?;
    if let Value::Mapping(settings) = &mut settings {
        Deserializer::from_str(&text).deserialize_map(NumbersAsWritten(settings))?;
    }
    settings.apply_merge()?;
    Ok(settings)
}

/// Reads the file again, to replace each number with its text. A name such as 3.10, or a key such as 12e7, is no number.
struct NumbersAsWritten<'a>(&'a mut Mapping);

impl<'de> Visitor<'de> for NumbersAsWritten<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("a mapping")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<Value>()? {
            match self.0.get_mut(&key) {
                Some(value @ Value::Number(_)) => *value = Value::String(map.next_value()?),
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}

fn flags(settings: Value, command: &Command, given: &ArgMatches) -> anyhow::Result<Vec<OsString>> {
    let settings = match settings {
        Value::Mapping(settings) => settings,
        Value::Null => return Ok(Vec::new()),
        _ => bail!("it must have a `flag: value` on each line"),
    };
    let is_given =
        |arg: &&Arg| given.value_source(arg.get_id().as_str()).is_some_and(|it| it != ValueSource::DefaultValue);
    let with_rivals = |arg| command.get_arg_conflicts_with(arg).into_iter().chain([arg]);
    let overridden: HashSet<_> =
        command.get_arguments().filter(is_given).flat_map(with_rivals).map(Arg::get_id).collect();
    let (mut flags, mut seen) = (Vec::new(), HashSet::new());
    for (key, value) in settings {
        let name = key.as_str().context("a key is not a flag's name")?.trim_start_matches('-').replace('_', "-");
        if let Some((first, _)) = name.split_once([' ', '\t', '=', ':']) {
            bail!("a colon and a space must follow {first:?}");
        }
        let is_named = |arg: &&Arg| {
            arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default()).any(|it| it == name)
        };
        let arg = command.get_arguments().find(is_named).filter(|_| name != CONFIG);
        let arg =
            arg.with_context(|| format!("{name:?} is not a flag that `{}` takes from a file", command.get_name()))?;
        ensure!(seen.insert(arg.get_id()), "{name} is set twice, under two names");
        let words = words_of(arg, &name, &value)?;
        flags.extend(words.into_iter().filter(|_| !overridden.contains(arg.get_id())).map(OsString::from));
    }
    Ok(flags)
}

fn words_of(arg: &Arg, name: &str, value: &Value) -> anyhow::Result<Vec<String>> {
    let takes_several =
        matches!(arg.get_action(), ArgAction::Append) || arg.get_num_args().is_some_and(|count| count.max_values() > 1);
    let word = |value: &Value| match value {
        Value::String(text) if text.contains("${") => {
            bail!("{name} names a variable, but none is expanded in this file")
        }
        Value::String(text) => Ok(format!("--{name}={text}")),
        // A number reads the same in JSON, and a flag that takes a mapping takes it in that form.
        other => Ok(format!("--{name}={}", serde_json::to_string(other)?)),
    };
    match value {
        // To skip it could leave a server without its keys.
        Value::Null => bail!("{name} has no value; remove the line, or put a value that starts with # in quotes"),
        _ if !arg.get_action().takes_values() => {
            // SGLang reads YAML 1.1, which has these words too.
            let spelt = value.as_str().map(str::to_ascii_lowercase);
            match (value.as_bool(), spelt.as_deref()) {
                (Some(true), _) | (_, Some("yes" | "on")) => Ok(vec![format!("--{name}")]),
                (Some(false), _) | (_, Some("no" | "off")) => Ok(Vec::new()),
                _ => bail!("{name} must be true or false"),
            }
        }
        Value::Sequence(items) if items.len() > 1 && !takes_several => bail!("{name} takes one value, not a list"),
        Value::Sequence(items) => items.iter().map(word).collect(),
        single => Ok(vec![word(single)?]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand(file: impl AsRef<[u8]>, line: &str) -> Result<String, String> {
        let long = |name| Arg::new(name).long(name);
        let up = Command::new("up").arg(config_flag()).args([
            long("model-path").alias("model").required_unless_present("MODEL"),
            Arg::new("MODEL").conflicts_with("model-path"),
            long("page-size"),
            long("hosts").action(ArgAction::Append),
            long("log-requests").action(ArgAction::SetTrue),
        ]);
        let path = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&path, file).unwrap();
        let given = ["baton", "up"]
            .into_iter()
            .chain(line.split_whitespace())
            .chain(["--config", path.path().to_str().unwrap()]);
        let words = with_config(&Command::new("baton").subcommand(up), given.map(Into::into).collect());
        let words = words.map_err(|error| format!("{error:#}"))?;
        Ok(Vec::from_iter(words[2..words.len() - 2].iter().map(|word| word.to_str().unwrap())).join(" "))
    }

    const FILE: &str = "# A comment\nmodel: é\npage_size: 32\nhosts: [a, b]\nlog-requests: true\n";
    const FLAGS: &str = "--model=é --page-size=32 --hosts=a --hosts=b --log-requests";

    #[test]
    fn a_file_gives_flags_and_the_command_line_replaces_them() {
        assert_eq!(expand(FILE, "").unwrap(), FLAGS);
        assert_eq!(expand(FILE, "other --hosts c").unwrap(), "--page-size=32 --log-requests other --hosts c");
        assert_eq!(expand("log-requests: No\nhosts: {a: [1]}", "").unwrap(), r#"--hosts={"a":[1]}"#);
        assert_eq!(expand("model: 3.10\npage-size: 12e7", "").unwrap(), "--model=3.10 --page-size=12e7");
        assert_eq!(expand("# Nothing\n", "").unwrap(), "");
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let windows = format!("\u{feff}{}", FILE.replace('\n', " \r\n\r\n"));
        let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [windows.into_bytes(), utf16, format!("---\n{}", FILE.trim_end()).into()] {
            assert_eq!(expand(bytes, "").unwrap(), FLAGS);
        }
    }

    #[test]
    fn a_bad_file_is_refused_with_its_cause() {
        for (file, expected) in [
            ("page-sise: 1", "\"page-sise\" is not a flag that `up` takes"),
            ("config: other.yaml", "\"config\" is not a flag"),
            ("model: a\nmodel_path: b", "set twice"),
            ("model: a\nmodel: b", "duplicate entry"),
            ("page-size: [1, 2]", "takes one value"),
            ("log-requests: 3", "true or false"),
            ("model: #secret", "model has no value"),
            ("model: ${secret}", "none is expanded"),
            ("model secret:", "a colon and a space must follow \"model\""),
            ("\nmodel: 77777777777777777777777777", "line 2: put so long a number in quotes"),
            ("- a", "`flag: value`"),
            ("model: a\n  b: c", "line 2"),
        ] {
            let error = expand(file, "").unwrap_err();
            assert!(error.contains(expected) && !error.contains("secret") && !error.contains("77777777"), "{error}");
        }
    }
}
