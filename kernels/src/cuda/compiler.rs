//! Compiles the kernel files at run time (JIT) with NVRTC, and caches the results on disk.

use std::path::{Path, PathBuf};
use std::{env, fs, io::Write};

use super::driver::Result;
use super::nvrtc::{self, Output};
use crate::BackendError;

/// The generation with wgmma and TMA. Later ones have other instructions.
pub(super) const HOPPER: u32 = 90;
/// The shared memory that every supported GPU allows a block. sm_86 and sm_89 allow no more.
pub(super) const PORTABLE_SHARED_BYTES: usize = 99 << 10;

/// The text of these files of `kernels/cuda/`, one after another.
macro_rules! files {
    ($($file:literal),+) => {
        concat!($(include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/cuda/", $file))),+)
    };
}
pub(super) use files;

/// A kernel file, and the sizes to compile it for.
pub(super) struct Source {
    pub name: &'static str,
    pub text: &'static str,
    pub defines: Vec<(&'static str, usize)>,
}

/// What to compile to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Target {
    /// Machine code for one generation. Any driver of NVRTC's major version loads it.
    Cubin(u32),
    /// PTX, which the driver compiles further. It suits a GPU that is newer than NVRTC, but only a driver that is not
    /// older.
    Ptx(u32),
}

impl Source {
    /// The compiled image, from the cache if it is there and intact. A cache that cannot be read or written only costs
    /// time.
    pub fn cached(&self, target: Target) -> Result<Vec<u8>> {
        let Some(folder) = cache_folder() else { return self.compile(target) };
        let key = blake3::hash(format!("{:?}", (nvrtc::version()?, self.options(target), self.program())).as_bytes());
        let path = folder.join(format!("{}-{}", self.name, &key.to_hex()[..32]));
        if let Some(image) = read_entry(&path) {
            return Ok(image);
        }
        let image = self.compile(target)?;
        let _ = fs::create_dir_all(&folder).and_then(|()| write_entry(&path, &image));
        Ok(image)
    }

    pub fn compile(&self, target: Target) -> Result<Vec<u8>> {
        let output = if matches!(target, Target::Cubin(_)) { Output::Cubin } else { Output::Ptx };
        nvrtc::compile(self.program(), self.options(target), output)?
            .map_err(|log| BackendError::Unsupported(format!("NVRTC cannot compile {}.cu: {log}", self.name)))
    }

    fn program(&self) -> String {
        format!("{}#line 1 \"{}.cu\"\n{}", include_str!("../../cuda/common.cuh"), self.name, self.text)
    }

    fn options(&self, target: Target) -> Vec<String> {
        let architecture = match target {
            Target::Cubin(HOPPER) => "-arch=sm_90a".to_owned(),
            Target::Ptx(HOPPER) => "-arch=compute_90a".to_owned(),
            Target::Cubin(generation) => format!("-arch=sm_{generation}"),
            Target::Ptx(_) => "-arch=compute_80".to_owned(),
        };
        let defines = self.defines.iter().map(|(name, value)| format!("-D{name}={value}"));
        [architecture, "--std=c++17".to_owned(), "--fmad=false".to_owned()].into_iter().chain(defines).collect()
    }
}

fn cache_folder() -> Option<PathBuf> {
    let folder = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")))?.join("baton/kernels"))
}

/// An entry is a hash of the image, then the image.
fn read_entry(path: &Path) -> Option<Vec<u8>> {
    let entry = fs::read(path).ok()?;
    let (hash, image) = entry.split_at_checked(blake3::OUT_LEN)?;
    (blake3::hash(image).as_bytes() == hash).then(|| image.to_vec())
}

/// Workers that start together may write at once. They write the same bytes, and a torn entry fails its hash.
fn write_entry(path: &Path, image: &[u8]) -> std::io::Result<()> {
    let mut file = fs::File::create(path)?;
    file.write_all(blake3::hash(image).as_bytes())?;
    file.write_all(image)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_kernel_calls_a_function_whose_bits_depend_on_the_compilers_version() {
        let stems = "sin cos tan sincos sinpi cospi sincospi tanh exp exp2 expm1 log log2 log1p pow erf rsqrt cbrt";
        for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/cuda")).unwrap() {
            let text = fs::read_to_string(file.unwrap().path()).unwrap();
            let code = text.lines().map(|line| line.split("//").next().unwrap());
            for call in code.flat_map(|line| line.split_inclusive('(')).filter_map(|part| part.strip_suffix('(')) {
                let name = call.rsplit(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
                assert!(!stems.split(' ').any(|stem| name == stem || name.strip_suffix('f') == Some(stem)), "{call}");
            }
        }
    }

    #[test]
    fn a_cache_entry_that_is_missing_cut_short_or_changed_is_not_used() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("entry");
        assert_eq!(read_entry(&path), None);
        write_entry(&path, b"machine code").unwrap();
        assert_eq!(read_entry(&path).unwrap(), b"machine code");
        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut changed = whole.clone();
            changed[at] ^= 1;
            for damaged in [&changed[..], &whole[..at]] {
                fs::write(&path, damaged).unwrap();
                assert_eq!(read_entry(&path), None);
            }
        }
    }
}
