//! Loads NVIDIA's libraries at run time, by their versioned names.
//!
//! The types are cudarc's, but not the loader. That one prefers an unversioned name, which may be any old toolkit's,
//! never tries `libnccl.so.2`, and panics at a missing function.

use super::driver::{self, Result};
use crate::BackendError;

/// Declares a struct with some functions of a library, and `find`, which loads them from a file.
macro_rules! functions {
    ($library:ident; $($name:ident($($parameter:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case, reason = "NVIDIA's names")]
        pub(super) struct $library {
            $($name: unsafe extern "C" fn($($parameter),*) -> $result,)*
            _library: libloading::Library,
        }

        impl $library {
            /// The error is the loader's own reason.
            fn find(file: &str) -> std::result::Result<Self, String> {
                let cause = |error: libloading::Error| {
                    std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
                };
                // SAFETY: loading NVIDIA's library has no precondition, and it is kept for as long as its functions.
                unsafe {
                    let library = libloading::Library::new(file).map_err(cause)?;
                    Ok(Self { $($name: *library.get(stringify!($name)).map_err(cause)?,)* _library: library })
                }
            }
        }
    };
}
pub(super) use functions;

/// One of the CUDA toolkit's libraries.
pub(super) struct Toolkit {
    pub name: &'static str,
    pub stem: &'static str,
    pub wheel: &'static str,
}

impl Toolkit {
    /// Takes the newest that the driver supports, or says what to install.
    pub fn find<T>(&self, find: impl Fn(&str) -> std::result::Result<T, String>) -> Result<T> {
        let version = driver::is_installed().then(driver::start).and_then(Result::ok);
        self.find_for(version.map_or(i32::MAX, |(version, _)| version / 1000), find)
    }

    fn find_for<T>(&self, driver_major: i32, find: impl Fn(&str) -> std::result::Result<T, String>) -> Result<T> {
        let Self { name, stem, wheel } = self;
        let mut causes = Vec::new();
        for major in [13, 12].into_iter().filter(|&major| major <= driver_major) {
            match find(&format!("{stem}.so.{major}")) {
                Ok(library) => return Ok(library),
                Err(cause) => causes.push(cause),
            }
        }
        let (toolkit, suffix) = if driver_major < 13 { ("12", "-cu12") } else { ("12 or 13", "") };
        Err(BackendError::Unsupported(format!(
            "{name} cannot be loaded ({}): install the CUDA {toolkit} toolkit or the `{wheel}{suffix}` wheel, and put \
             its lib folder on LD_LIBRARY_PATH",
            causes.join("; ")
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_library_that_the_driver_supports_is_taken_and_never_an_unversioned_one() {
        let toolkit = Toolkit { name: "NVRTC", stem: "libnvrtc", wheel: "nvidia-cuda-nvrtc" };
        let find = |driver_major, installed: &[&'static str]| {
            toolkit.find_for(driver_major, |file| {
                installed.iter().copied().find(|&it| it == file).ok_or(format!("no {file}"))
            })
        };
        let all = ["libnvrtc.so", "libnvrtc.so.12", "libnvrtc.so.13"];
        assert_eq!([12, 13, 14].map(|driver| find(driver, &all).unwrap()), [all[1], all[2], all[2]]);
        let refusal = find(12, &["libnvrtc.so", "libnvrtc.so.13"]).unwrap_err().to_string();
        assert!(refusal.contains("(no libnvrtc.so.12)") && refusal.contains("`nvidia-cuda-nvrtc-cu12`"), "{refusal}");
    }
}
