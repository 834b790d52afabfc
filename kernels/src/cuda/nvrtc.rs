//! NVRTC, loaded at run time.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use cudarc::nvrtc::sys::nvrtcProgram;

use super::driver::Result;
use super::library::{Toolkit, functions};
use crate::BackendError;

type Strings = *const *const c_char;

functions! {
    Nvrtc;
    nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
    nvrtcGetErrorString(c_int) -> *const c_char;
    nvrtcCreateProgram(*mut nvrtcProgram, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int;
    nvrtcCompileProgram(nvrtcProgram, c_int, Strings) -> c_int;
    nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> c_int;
    nvrtcGetCUBIN(nvrtcProgram, *mut u8) -> c_int;
    nvrtcGetPTXSize(nvrtcProgram, *mut usize) -> c_int;
    nvrtcGetPTX(nvrtcProgram, *mut u8) -> c_int;
    nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> c_int;
    nvrtcGetProgramLog(nvrtcProgram, *mut u8) -> c_int;
    nvrtcDestroyProgram(*mut nvrtcProgram) -> c_int;
}

#[derive(Clone, Copy)]
pub(super) enum Output {
    Cubin,
    Ptx,
    Log,
}

/// NVRTC's major and minor version, or what to install.
pub(super) fn version() -> Result<(i32, i32)> {
    let (nvrtc, mut major, mut minor) = (Nvrtc::get()?, 0, 0);
    // SAFETY: both are places for an int.
    nvrtc.check(unsafe { (nvrtc.nvrtcVersion)(&mut major, &mut minor) })?;
    Ok((major, minor))
}

/// Compiles `text`. The inner error is the compiler's log.
pub(super) fn compile(
    text: String,
    options: Vec<String>,
    output: Output,
) -> Result<std::result::Result<Vec<u8>, String>> {
    let c_string = |text: String| CString::new(text).expect("kernel files and options are text");
    let (nvrtc, text, mut program) = (Nvrtc::get()?, c_string(text), null_mut());
    let options: Vec<_> = options.into_iter().map(c_string).collect();
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    // SAFETY: the program and the strings live until the end of this block.
    unsafe {
        nvrtc.check((nvrtc.nvrtcCreateProgram)(&mut program, text.as_ptr(), null(), 0, null(), null()))?;
        let result = match nvrtc.check((nvrtc.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr())) {
            Ok(()) => nvrtc.read(program, output).map(Ok),
            Err(error) => nvrtc
                .read(program, Output::Log)
                .map(|log| Err(format!("{error}: {}", String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n'])))),
        };
        (nvrtc.nvrtcDestroyProgram)(&mut program);
        result
    }
}

impl Nvrtc {
    fn get() -> Result<&'static Self> {
        const TOOLKIT: Toolkit = Toolkit { name: "NVRTC", stem: "libnvrtc", wheel: "nvidia-cuda-nvrtc" };
        static NVRTC: LazyLock<Result<Nvrtc>> = LazyLock::new(|| TOOLKIT.find(Nvrtc::find));
        NVRTC.as_ref().map_err(Clone::clone)
    }

    fn check(&self, result: c_int) -> Result<()> {
        if result == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any code.
        let text = unsafe { CStr::from_ptr((self.nvrtcGetErrorString)(result)) };
        Err(BackendError::Unsupported(text.to_string_lossy().into_owned()))
    }

    /// # Safety
    /// `program` is live.
    unsafe fn read(&self, program: nvrtcProgram, output: Output) -> Result<Vec<u8>> {
        let (size, get) = match output {
            Output::Cubin => (self.nvrtcGetCUBINSize, self.nvrtcGetCUBIN),
            Output::Ptx => (self.nvrtcGetPTXSize, self.nvrtcGetPTX),
            Output::Log => (self.nvrtcGetProgramLogSize, self.nvrtcGetProgramLog),
        };
        let mut length = 0;
        // SAFETY: the caller's promise.
        self.check(unsafe { size(program, &mut length) })?;
        let mut bytes = vec![0; length];
        // SAFETY: the buffer has the size asked for.
        self.check(unsafe { get(program, bytes.as_mut_ptr()) })?;
        Ok(bytes)
    }
}
