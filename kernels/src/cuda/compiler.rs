//! Compiles the kernel files with NVRTC, and keeps the results on disk.

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::{env, fs, io::Write};

use cudarc::nvrtc::result::{self as nvrtc, NvrtcError};
use cudarc::nvrtc::sys;

use super::driver::Result;
use crate::BackendError;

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
    /// For the driver to finish. It suits a GPU that is newer than NVRTC, but only a driver that is not older.
    Ptx,
}

/// NVRTC's major and minor version, or what to install.
pub(super) fn version() -> Result<(i32, i32)> {
    // SAFETY: loading NVIDIA's library has no precondition.
    if !unsafe { sys::is_culib_present() } {
        return Err(BackendError::Unsupported(missing("NVRTC", "libnvrtc", "nvidia-cuda-nvrtc")));
    }
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the library is there, and both are places for an int.
    unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result().map_err(failed)?;
    Ok((major, minor))
}

/// Says how to get one of the toolkit's libraries.
pub(super) fn missing(name: &str, file: &str, wheel: &str) -> String {
    format!(
        "{name} was not found ({file}.so.13 or .so.12): install the CUDA 12 or 13 toolkit or the `{wheel}` wheel \
         (`{wheel}-cu12` for a driver before 580), and put its lib folder on LD_LIBRARY_PATH"
    )
}

fn failed(error: NvrtcError) -> BackendError {
    BackendError::Unsupported(format!("NVRTC failed: {:?}", error.0))
}

impl Source {
    /// From the cache if it is there and whole. A cache that cannot be read or written only costs time.
    pub fn cached(&self, target: Target) -> Result<Vec<u8>> {
        let Some(folder) = cache_folder() else { return self.compile(target) };
        let key = blake3::hash(format!("{:?}", (version()?, self.options(target), self.program())).as_bytes());
        let path = folder.join(format!("{}-{}", self.name, &key.to_hex()[..32]));
        if let Some(image) = read_entry(&path) {
            return Ok(image);
        }
        let image = self.compile(target)?;
        let _ = fs::create_dir_all(&folder).and_then(|()| write_entry(&path, &image));
        Ok(image)
    }

    pub fn compile(&self, target: Target) -> Result<Vec<u8>> {
        let text = CString::new(self.program()).expect("kernel files are text");
        let program = nvrtc::create_program(&text, None).map_err(failed)?;
        // SAFETY: the program and its text live until the end of this block, and each buffer has the size asked for.
        unsafe {
            let image = nvrtc::compile_program(program, &self.options(target)).and_then(|()| match target {
                Target::Cubin(_) => output(program, sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN),
                Target::Ptx => output(program, sys::nvrtcGetPTXSize, sys::nvrtcGetPTX),
            });
            let log = output(program, sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog).unwrap_or_default();
            let _ = nvrtc::destroy_program(program);
            image.map_err(|error| {
                let log = String::from_utf8_lossy(&log);
                let log = log.trim_end_matches(['\0', '\n']);
                BackendError::Unsupported(format!("NVRTC cannot compile {}.cu ({:?}): {log}", self.name, error.0))
            })
        }
    }

    fn program(&self) -> String {
        format!("{}#line 1 \"{}.cu\"\n{}", include_str!("../../cuda/common.cuh"), self.name, self.text)
    }

    fn options(&self, target: Target) -> Vec<String> {
        let architecture = match target {
            Target::Cubin(generation) => format!("-arch=sm_{generation}"),
            Target::Ptx => "-arch=compute_80".to_owned(),
        };
        let defines = self.defines.iter().map(|(name, value)| format!("-D{name}={value}"));
        [architecture, "--std=c++17".to_owned(), "--fmad=false".to_owned()].into_iter().chain(defines).collect()
    }
}

/// # Safety
/// `program` is live, and `size` gives the number of bytes that `get` writes.
unsafe fn output(
    program: sys::nvrtcProgram,
    size: unsafe fn(sys::nvrtcProgram, *mut usize) -> sys::nvrtcResult,
    get: unsafe fn(sys::nvrtcProgram, *mut std::ffi::c_char) -> sys::nvrtcResult,
) -> std::result::Result<Vec<u8>, NvrtcError> {
    let mut length = 0;
    // SAFETY: the caller's promise.
    unsafe { size(program, &mut length) }.result()?;
    let mut bytes = vec![0u8; length];
    // SAFETY: the caller's promise.
    unsafe { get(program, bytes.as_mut_ptr().cast()) }.result()?;
    Ok(bytes)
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
