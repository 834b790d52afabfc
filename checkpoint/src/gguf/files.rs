//! Finds the files of a GGUF model, by their names.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use super::header::MAGIC;
use crate::error::{CheckpointError, Result};

pub(crate) const EXTENSION: &str = ".gguf";
const MAX_PARTS: usize = 1 << 10;

/// The GGUF file that `path` is, or the one in the folder `path` if that has no safetensors.
pub(crate) fn find(path: &Path) -> Result<Option<PathBuf>> {
    if path.is_file() {
        let mut magic = [0; MAGIC.len()];
        let has_magic = File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == MAGIC;
        return Ok((has_magic || path.to_string_lossy().ends_with(EXTENSION)).then(|| path.to_owned()));
    }
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    let names: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    if names.iter().any(|name| name.ends_with(".safetensors")) {
        return Ok(None);
    }
    match &models(names.iter().map(String::as_str))[..] {
        [] => Ok(None),
        [name] => Ok(Some(path.join(name))),
        several => Err(CheckpointError::SeveralModels { place: format!("{path:?}"), files: format!("{several:?}") }),
    }
}

/// The first file of each model among `names`, in order. Vision towers, drafters and importance matrices are no models.
pub(crate) fn models<'a>(names: impl Iterator<Item = &'a str>) -> Vec<String> {
    let is_model = |name: &&str| {
        let file = name.rsplit('/').next().unwrap_or(name).to_lowercase();
        let is_extra = file.contains("mmproj") || ["mtp-", "imatrix", "."].iter().any(|it| file.starts_with(it));
        file.ends_with(EXTENSION) && !is_extra && !file.ends_with("imatrix.gguf")
    };
    let mut first: Vec<_> = names.filter(is_model).filter_map(|name| part_names(name).next()).collect();
    first.sort_unstable();
    first.dedup();
    first
}

/// The names of all files of the model that has the file `name`, in order.
pub(crate) fn part_names(name: &str) -> impl Iterator<Item = String> {
    let split = split(name);
    (1..=split.map_or(1, |(_, count)| count)).map(move |part| match split {
        Some((stem, count)) => format!("{stem}-{part:05}-of-{count:05}{EXTENSION}"),
        None => name.to_owned(),
    })
}

/// The stem and the number of files, for a name such as `STEM-00001-of-00003.gguf`.
fn split(name: &str) -> Option<(&str, usize)> {
    let (rest, count) = name.strip_suffix(EXTENSION)?.rsplit_once("-of-")?;
    let (stem, part) = rest.rsplit_once('-')?;
    let number = |text: &str| text.parse().ok().filter(|number| text.len() == 5 && (1..=MAX_PARTS).contains(number));
    number(part).and(number(count)).map(|count| (stem, count))
}

/// The paths of all files of the model that has the file `path`, in order.
pub(crate) fn parts(path: &Path) -> Vec<PathBuf> {
    match path.file_name().and_then(|name| name.to_str()) {
        Some(name) => part_names(name).map(|name| path.with_file_name(name)).collect(),
        None => vec![path.to_owned()],
    }
}
