//! Loading the library, and its exported functions.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{mem, ptr};

use crate::as_guest;
use crate::bindings::*;
use crate::environment::without_psm_handlers;

type GetInfo = unsafe extern "C" fn(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    info: *mut *mut fi_info,
) -> c_int;
type OpenFabric =
    unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int;

/// A loaded libfabric. It is never unloaded.
pub struct Library {
    /// The file that the system loader chose.
    pub path: PathBuf,
    /// The library's major and minor version.
    pub version: (u16, u16),
    /// `fi_getinfo`.
    pub getinfo: GetInfo,
    /// `fi_dupinfo`, which is `fi_allocinfo` when given null.
    pub dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    /// `fi_freeinfo`.
    pub freeinfo: unsafe extern "C" fn(*mut fi_info),
    /// `fi_fabric`.
    pub fabric: OpenFabric,
    strerror: extern "C" fn(c_int) -> *const c_char,
}

impl Library {
    /// Loads `file`, a path or a name for the system loader to look up. The error is the loader's.
    ///
    /// # Safety
    /// Loading runs the file's initialisers, so it must be a libfabric, or harmless.
    pub unsafe fn load(file: &OsStr) -> Result<Self, String> {
        let name = CString::new(file.as_bytes()).map_err(|error| error.to_string())?;
        // SAFETY: the caller vouches for the file.
        let open = || unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
        let handle = as_guest(|| without_psm_handlers(open));
        if handle.is_null() {
            return Err(loader_error());
        }
        // SAFETY: the handle is open, and each type is that of the function at that version.
        // Newer versions of these symbols have other struct layouts.
        unsafe {
            let version: extern "C" fn() -> u32 = symbol(handle, c"fi_version", c"FABRIC_1.0")?;
            let mut library = Self {
                path: file.into(),
                version: ((version() >> 16) as u16, version() as u16),
                getinfo: symbol(handle, c"fi_getinfo", c"FABRIC_1.3")?,
                dupinfo: symbol(handle, c"fi_dupinfo", c"FABRIC_1.3")?,
                freeinfo: symbol(handle, c"fi_freeinfo", c"FABRIC_1.3")?,
                fabric: symbol(handle, c"fi_fabric", c"FABRIC_1.1")?,
                strerror: symbol(handle, c"fi_strerror", c"FABRIC_1.0")?,
            };
            if let Some(path) = file_of(version as *const c_void) {
                library.path = OsStr::from_bytes(path.to_bytes()).into();
            }
            Ok(library)
        }
    }

    /// `fi_strerror`, for a positive error number.
    pub fn strerror(&self, code: c_int) -> String {
        // SAFETY: the function returns a static string for any number that is not negative.
        unsafe { CStr::from_ptr((self.strerror)(code.max(0))) }.to_string_lossy().into()
    }
}

/// # Safety
/// `handle` is from `dlopen`, and `F` is the symbol's function pointer type.
unsafe fn symbol<F>(handle: *mut c_void, name: &CStr, version: &CStr) -> Result<F, String> {
    // SAFETY: passed on from the caller.
    unsafe {
        let address = libc::dlvsym(handle, name.as_ptr(), version.as_ptr());
        if address.is_null() { Err(loader_error()) } else { Ok(mem::transmute_copy(&address)) }
    }
}

/// The file that `address` was loaded from.
fn file_of(address: *const c_void) -> Option<CString> {
    let mut info = libc::Dl_info {
        dli_fname: ptr::null(),
        dli_fbase: ptr::null_mut(),
        dli_sname: ptr::null(),
        dli_saddr: ptr::null_mut(),
    };
    // SAFETY: `dladdr` takes any address, and sets the name only to a string.
    unsafe {
        libc::dladdr(address, &mut info);
        (!info.dli_fname.is_null()).then(|| CStr::from_ptr(info.dli_fname).into())
    }
}

fn loader_error() -> String {
    // SAFETY: `dlerror` gives null, or a string that lasts until this thread's next loader call.
    let text = unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text)) };
    text.unwrap_or(c"unknown loader error").to_string_lossy().into()
}
