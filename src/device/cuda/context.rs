//! Working in one of the program's contexts, and leaving the thread as it was.

use std::ffi::c_int;
use std::ptr::null_mut;

use libfabric_sys::cuda::{CU_STREAM_CAPTURE_MODE_RELAXED, CUcontext, CUdevice, Driver};

use super::driver::{call, driver};
use crate::error::Result;

pub(super) struct Context {
    handle: CUcontext,
    /// The GPU whose primary context this is, if that was retained for it.
    retained: Option<CUdevice>,
}

// SAFETY: any number of threads may use a context at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// # Safety
    /// The context must outlive every call of [`enter`](Self::enter).
    pub unsafe fn borrowed(handle: CUcontext) -> Self {
        Self { handle, retained: None }
    }

    /// The one that the CUDA runtime uses for a GPU.
    pub fn primary(ordinal: c_int) -> Result<Self> {
        let (driver, mut device, mut handle) = (driver()?, 0, null_mut());
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(driver, cuDeviceGet(&mut device, ordinal))?;
            call!(driver, cuDevicePrimaryCtxRetain(&mut handle, device))?;
        }
        Ok(Self { handle, retained: Some(device) })
    }

    /// Runs `work` with this context current.
    ///
    /// While any thread captures a graph, a wait for an event would fail and ruin that capture. So
    /// this thread is exempt meanwhile.
    pub fn enter<R>(&self, work: impl FnOnce(&Driver) -> Result<R>) -> Result<R> {
        let (driver, mut mode) = (driver()?, CU_STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: the context is alive, and the pointers are to locals.
        unsafe {
            call!(driver, cuCtxPushCurrent_v2(self.handle))?;
            let result =
                call!(driver, cuThreadExchangeStreamCaptureMode(&mut mode)).and_then(|()| {
                    let result = work(driver);
                    (driver.cuThreadExchangeStreamCaptureMode)(&mut mode);
                    result
                });
            (driver.cuCtxPopCurrent_v2)(&mut null_mut());
            result
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let (Some(device), Ok(driver)) = (self.retained, driver()) {
            // SAFETY: this gives up only the count that `primary` took.
            unsafe { (driver.cuDevicePrimaryCtxRelease_v2)(device) };
        }
    }
}
