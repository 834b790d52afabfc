//! The driver's result codes, and the cause that goes with a failure.

use std::ffi::CStr;

macro_rules! codes {
    ($($variant:ident = $value:literal $name:literal,)*) => {
        /// A `CUresult`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(i32)]
        pub enum Code {
            $($variant = $value,)*
        }

        impl Code {
            pub fn name_of(value: i32) -> Option<&'static CStr> {
                match value {
                    $($value => Some($name),)*
                    _ => None,
                }
            }
        }
    };
}

codes! {
    Success = 0 c"CUDA_SUCCESS",
    InvalidValue = 1 c"CUDA_ERROR_INVALID_VALUE",
    OutOfMemory = 2 c"CUDA_ERROR_OUT_OF_MEMORY",
    NotInitialized = 3 c"CUDA_ERROR_NOT_INITIALIZED",
    NoDevice = 100 c"CUDA_ERROR_NO_DEVICE",
    InvalidDevice = 101 c"CUDA_ERROR_INVALID_DEVICE",
    InvalidImage = 200 c"CUDA_ERROR_INVALID_IMAGE",
    InvalidContext = 201 c"CUDA_ERROR_INVALID_CONTEXT",
    InvalidPtx = 218 c"CUDA_ERROR_INVALID_PTX",
    InvalidHandle = 400 c"CUDA_ERROR_INVALID_HANDLE",
    IllegalState = 401 c"CUDA_ERROR_ILLEGAL_STATE",
    NotFound = 500 c"CUDA_ERROR_NOT_FOUND",
    NotReady = 600 c"CUDA_ERROR_NOT_READY",
    IllegalAddress = 700 c"CUDA_ERROR_ILLEGAL_ADDRESS",
    MisalignedAddress = 716 c"CUDA_ERROR_MISALIGNED_ADDRESS",
    LaunchFailed = 719 c"CUDA_ERROR_LAUNCH_FAILED",
    NotSupported = 801 c"CUDA_ERROR_NOT_SUPPORTED",
    CaptureUnsupported = 900 c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
    CaptureInvalidated = 901 c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
    CaptureMerge = 902 c"CUDA_ERROR_STREAM_CAPTURE_MERGE",
    CaptureUnmatched = 903 c"CUDA_ERROR_STREAM_CAPTURE_UNMATCHED",
    CaptureUnjoined = 904 c"CUDA_ERROR_STREAM_CAPTURE_UNJOINED",
    CaptureIsolation = 905 c"CUDA_ERROR_STREAM_CAPTURE_ISOLATION",
    CaptureImplicit = 906 c"CUDA_ERROR_STREAM_CAPTURE_IMPLICIT",
    CapturedEvent = 907 c"CUDA_ERROR_CAPTURED_EVENT",
    CaptureWrongThread = 908 c"CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD",
    InvalidClusterSize = 912 c"CUDA_ERROR_INVALID_CLUSTER_SIZE",
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub code: Code,
    pub cause: String,
    /// In a race, the step that made the earlier access.
    pub earlier_step: Option<u32>,
}

pub type Result<T = ()> = std::result::Result<T, Fault>;

impl Fault {
    #[cold]
    pub fn new(code: Code, cause: String) -> Self {
        Self { code, cause, earlier_step: None }
    }

    /// Says where the fault happened.
    pub fn within(self, place: impl std::fmt::Display) -> Self {
        Self { cause: format!("{place}: {}", self.cause), ..self }
    }
}

/// A [`Fault`] from a code's name and a formatted cause.
macro_rules! fault {
    ($code:ident, $($cause:tt)*) => {
        $crate::fault::Fault::new($crate::fault::Code::$code, format!($($cause)*))
    };
}

/// Returns a [`Fault`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($fault:tt)*) => {
        if !$condition {
            return Err($crate::fault::fault!($($fault)*));
        }
    };
}

pub(crate) use {ensure, fault};
