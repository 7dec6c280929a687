//! Error codes: their names, and the code of each fault.

use std::ffi::{CStr, CString};
use std::sync::LazyLock;

use cudarc::driver::sys::CUresult;
use cudarc::driver::sys::cudaError_enum::*;

use crate::FaultKind;

/// Every code that the driver returns.
const CODES: &[CUresult] = &[
    CUDA_SUCCESS,
    CUDA_ERROR_INVALID_VALUE,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_ERROR_NOT_INITIALIZED,
    CUDA_ERROR_NO_DEVICE,
    CUDA_ERROR_INVALID_DEVICE,
    CUDA_ERROR_INVALID_CONTEXT,
    CUDA_ERROR_NO_BINARY_FOR_GPU,
    CUDA_ERROR_INVALID_PTX,
    CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
    CUDA_ERROR_FILE_NOT_FOUND,
    CUDA_ERROR_OPERATING_SYSTEM,
    CUDA_ERROR_INVALID_HANDLE,
    CUDA_ERROR_ILLEGAL_STATE,
    CUDA_ERROR_NOT_FOUND,
    CUDA_ERROR_NOT_READY,
    CUDA_ERROR_ILLEGAL_ADDRESS,
    CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
    CUDA_ERROR_LAUNCH_TIMEOUT,
    CUDA_ERROR_CONTEXT_IS_DESTROYED,
    CUDA_ERROR_ILLEGAL_INSTRUCTION,
    CUDA_ERROR_MISALIGNED_ADDRESS,
    CUDA_ERROR_LAUNCH_FAILED,
    CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,
    CUDA_ERROR_TENSOR_MEMORY_LEAK,
    CUDA_ERROR_NOT_SUPPORTED,
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
    CUDA_ERROR_STREAM_CAPTURE_MERGE,
    CUDA_ERROR_STREAM_CAPTURE_UNMATCHED,
    CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
    CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
    CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
    CUDA_ERROR_CAPTURED_EVENT,
    CUDA_ERROR_UNKNOWN,
];

pub fn name_of(code: u32) -> Option<&'static CStr> {
    static NAMES: LazyLock<Vec<CString>> = LazyLock::new(|| {
        CODES.iter().map(|code| CString::new(format!("{code:?}")).unwrap_or_default()).collect()
    });
    CODES.iter().position(|&known| known as u32 == code).map(|index| NAMES[index].as_c_str())
}

/// Hardware would let some faults pass; those count as a failed launch.
pub fn code_of(kind: FaultKind) -> CUresult {
    match kind {
        FaultKind::OutOfBounds => CUDA_ERROR_ILLEGAL_ADDRESS,
        FaultKind::Misaligned => CUDA_ERROR_MISALIGNED_ADDRESS,
        FaultKind::Deadlock | FaultKind::SpinsOnAnotherBlock => CUDA_ERROR_LAUNCH_TIMEOUT,
        FaultKind::LeakedTensorMemory => CUDA_ERROR_TENSOR_MEMORY_LEAK,
        FaultKind::Undefined | FaultKind::Unsupported => CUDA_ERROR_ILLEGAL_INSTRUCTION,
        _ => CUDA_ERROR_LAUNCH_FAILED,
    }
}
