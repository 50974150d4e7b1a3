//! Settings of a cxi domain, which libfabric's common API lacks. They are in its `fi_cxi_ext.h`.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use libfabric_sys as sys;

use super::{check, failed};
use crate::error::Result;
use crate::ofi::calls::Errno;

const SET_PROV_KEY_CACHE: c_int = -(0xccc << 16) + 7;

/// The start of `fi_cxi_dom_ops`, which later versions only extend.
#[repr(C)]
struct DomainOps {
    cntr_read: *const c_void,
    topology: *const c_void,
    enable_hybrid_mr_desc: Option<unsafe extern "C" fn(*mut sys::fid, bool) -> c_int>,
}

/// Gives each region a key of its own, since a cached one lets peers write, and outlives the region.
/// Then has reads use our descriptors, or each would pin its buffer under the engine's lock.
///
/// # Safety
/// `domain` is an open cxi domain that has no endpoint yet.
pub(super) unsafe fn prepare(domain: *mut sys::fid) -> Result<()> {
    let (mut is_cached, mut ops) = (false, null_mut::<c_void>());
    // SAFETY: the command takes a `bool`, and that name gives a `fi_cxi_dom_ops`.
    unsafe {
        check(sys::fi_control(domain, SET_PROV_KEY_CACHE, (&raw mut is_cached).cast()))
            .map_err(failed("turning off cxi's key cache"))?;
        check(sys::fi_open_ops(domain, c"dom_ops_v3".as_ptr(), 0, &mut ops, null_mut()))
            .and_then(|_| {
                let enable =
                    ops.cast::<DomainOps>().as_ref().and_then(|it| it.enable_hybrid_mr_desc);
                check(enable.ok_or(Errno(libc::ENOSYS))?(domain, true))
            })
            .map_err(failed("enable_hybrid_mr_desc"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::ffi::{CStr, c_char};

    use super::*;

    thread_local! {
        /// Whether keys are cached, and whether descriptors are used.
        static STATE: Cell<(bool, bool)> = const { Cell::new((true, false)) };
    }

    unsafe extern "C" fn control(_: *mut sys::fid, command: c_int, value: *mut c_void) -> c_int {
        // The eighth name of the header's enum, which starts at -0x0ccc0000.
        if command != -214_695_929 {
            return -libc::ENOSYS;
        }
        // SAFETY: the command comes with a `bool`.
        STATE.set((unsafe { *value.cast() }, STATE.get().1));
        0
    }

    unsafe extern "C" fn enable(_: *mut sys::fid, is_on: bool) -> c_int {
        STATE.set((STATE.get().0, is_on));
        0
    }

    unsafe extern "C" fn open_ops(
        _: *mut sys::fid,
        name: *const c_char,
        _: u64,
        ops: *mut *mut c_void,
        _: *mut c_void,
    ) -> c_int {
        type Entry = Option<unsafe extern "C" fn(*mut sys::fid, bool) -> c_int>;
        static TABLE: [Entry; 3] = [None, None, Some(enable)];
        // SAFETY: the caller passes a string, and room for a pointer.
        unsafe {
            *ops = TABLE.as_ptr().cast_mut().cast();
            if CStr::from_ptr(name) == c"dom_ops_v3" { 0 } else { -libc::EINVAL }
        }
    }

    #[test]
    fn a_domain_is_refused_unless_its_keys_are_uncached_and_descriptors_used() {
        for has_control in [false, true] {
            let mut ops = sys::fi_ops { ops_open: Some(open_ops), ..Default::default() };
            ops.control = has_control.then_some(control);
            let mut domain = sys::fid { ops: &mut ops, ..Default::default() };
            // SAFETY: the stand-in has the calls of a cxi domain.
            assert_eq!(unsafe { prepare(&mut domain) }.is_ok(), has_control);
            assert_eq!(STATE.get(), (!has_control, has_control));
        }
    }
}
