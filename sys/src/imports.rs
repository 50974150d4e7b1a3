//! Replaces a few of the C library functions that libfabric imports.
//!
//! libfabric opens its descriptors without close-on-exec, so a child that the program spawns
//! would keep our ports bound and our connections open. Setting the flag afterwards is too late:
//! sockets are accepted inside any poll, while another thread may spawn, and `posix_spawn` runs no
//! fork handlers. So we rewrite libfabric's own global offset table, the array through which it
//! calls other libraries, to reach versions that set the flag atomically. No other library's
//! calls change.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{io, ptr, slice};

use libc::{Elf64_Phdr, Elf64_Sym, SOCK_CLOEXEC, sockaddr, socklen_t};

/// Defines the replacements, and a function that finds one by name.
macro_rules! replacements {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {
        fn replacement(name: &CStr) -> Option<*mut c_void> {
            $(
                unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
                    // SAFETY: the call has the same contract as the one that libfabric made.
                    unsafe { $body }
                }
                if name.to_bytes() == stringify!($name).as_bytes() {
                    return Some($name as *mut c_void);
                }
            )*
            None
        }
    };
}

replacements! {
    fn socket(family: c_int, kind: c_int, protocol: c_int) {
        libc::socket(family, kind | SOCK_CLOEXEC, protocol)
    }
    fn socketpair(family: c_int, kind: c_int, protocol: c_int, pair: *mut c_int) {
        libc::socketpair(family, kind | SOCK_CLOEXEC, protocol, pair)
    }
    fn accept(listener: c_int, address: *mut sockaddr, len: *mut socklen_t) {
        libc::accept4(listener, address, len, SOCK_CLOEXEC)
    }
    fn epoll_create(_size: c_int) {
        libc::epoll_create1(libc::EPOLL_CLOEXEC)
    }
    fn eventfd(count: u32, flags: c_int) {
        libc::eventfd(count, flags | libc::EFD_CLOEXEC)
    }
    fn pipe(pair: *mut c_int) {
        libc::pipe2(pair, libc::O_CLOEXEC)
    }
    // Providers set variables as they start, which races with any thread that reads one.
    fn setenv(name: *const c_char, value: *const c_char, overwrite: c_int) {
        if crate::guest::inside() { 0 } else { libc::setenv(name, value, overwrite) }
    }
}

/// The relocation types that fill a table slot with a function's address: `GLOB_DAT` and
/// `JUMP_SLOT`. On other architectures nothing is replaced.
const SLOT_TYPES: &[u32] = if cfg!(target_arch = "x86_64") {
    &[6, 7]
} else if cfg!(target_arch = "aarch64") {
    &[1025, 1026]
} else {
    &[]
};

const DT_PLTRELSZ: i64 = 2;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_RELA: i64 = 7;
const DT_RELASZ: i64 = 8;
const DT_JMPREL: i64 = 23;

#[repr(C)]
struct Dynamic {
    tag: i64,
    value: usize,
}

#[repr(C)]
struct Relocation {
    offset: usize,
    info: u64,
    addend: i64,
}

/// A loaded shared object.
struct Object {
    base: usize,
    segments: &'static [Elf64_Phdr],
}

impl Object {
    /// # Safety
    /// The object that holds `address` is never unloaded.
    unsafe fn holding(address: usize) -> Option<Self> {
        type Search = (usize, Option<Object>);
        unsafe extern "C" fn visit(
            info: *mut libc::dl_phdr_info,
            _size: usize,
            search: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader passes a valid description, and our own `Search`.
            let (info, (address, found)) = unsafe { (&*info, &mut *search.cast::<Search>()) };
            // SAFETY: the headers are mapped as long as the object is.
            let segments = unsafe { slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
            let object = Object { base: info.dlpi_addr as usize, segments };
            let holds = object.ranges(libc::PT_LOAD).any(|range| range.contains(address));
            *found = holds.then_some(object);
            holds.into()
        }
        let mut search: Search = (address, None);
        // SAFETY: `visit` takes the pointer as the `Search` that it is.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        search.1
    }

    fn ranges(&self, kind: u32) -> impl Iterator<Item = std::ops::Range<usize>> {
        self.segments.iter().filter(move |segment| segment.p_type == kind).map(|segment| {
            let start = self.base + segment.p_vaddr as usize;
            start..start + segment.p_memsz as usize
        })
    }

    /// An entry of the dynamic section. glibc has already added the base to those that point.
    fn dynamic(&self, tag: i64) -> Option<usize> {
        let range = self.ranges(libc::PT_DYNAMIC).next()?;
        // SAFETY: the segment is a mapped array of these entries.
        let entries = unsafe { array::<Dynamic>(range.start, range.len()) };
        let mut entries = entries.iter().take_while(|entry| entry.tag != 0);
        entries.find(|entry| entry.tag == tag).map(|entry| entry.value)
    }

    /// Each imported function's name, and the address of its slot.
    fn imports(&self) -> impl Iterator<Item = (&'static CStr, usize)> {
        [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)]
            .into_iter()
            .filter_map(|(start, size)| self.dynamic(start).zip(self.dynamic(size)))
            // SAFETY: the dynamic section says that the relocations are there.
            .flat_map(|(start, size)| unsafe { array::<Relocation>(start, size) })
            .filter(|relocation| SLOT_TYPES.contains(&(relocation.info as u32)))
            .filter_map(|relocation| {
                let symbols = self.dynamic(DT_SYMTAB)? as *const Elf64_Sym;
                let names = self.dynamic(DT_STRTAB)? as *const c_char;
                // SAFETY: the loader has used this same symbol and name.
                let name = unsafe {
                    let symbol = &*symbols.add((relocation.info >> 32) as usize);
                    CStr::from_ptr(names.add(symbol.st_name as usize))
                };
                Some((name, self.base + relocation.offset))
            })
    }

    /// # Safety
    /// `slot` is from [`imports`](Self::imports), and `function` can stand in for its function.
    unsafe fn replace(&self, slot: usize, function: *mut c_void) -> io::Result<()> {
        // SAFETY: `sysconf` has no preconditions.
        let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let page = |address: usize| address & !(page_size - 1);
        // The loader makes the whole pages of this segment read-only after filling them.
        let sealed = (self.ranges(libc::PT_GNU_RELRO))
            .any(|range| (page(range.start)..page(range.end)).contains(&slot));
        let protect = |protection| {
            // SAFETY: the page holds only data, and stays readable.
            let failed = sealed && unsafe { libc::mprotect(page(slot) as _, 1, protection) } != 0;
            if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
        };
        protect(libc::PROT_READ | libc::PROT_WRITE)?;
        // SAFETY: the slot is an aligned, writable pointer. A thread that is calling through it
        // gets the old function or the new one.
        unsafe { AtomicPtr::from_ptr(slot as *mut *mut c_void) }.store(function, Ordering::Release);
        protect(libc::PROT_READ)
    }
}

/// # Safety
/// `size` bytes of `T`s stay mapped at `start`.
unsafe fn array<T>(start: usize, size: usize) -> &'static [T] {
    // SAFETY: passed on from the caller.
    unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(start), size / size_of::<T>()) }
}

/// Replaces the imports of the shared object that holds `address`.
///
/// # Safety
/// That object is never unloaded.
pub(crate) unsafe fn redirect(address: *const c_void) -> io::Result<()> {
    if SLOT_TYPES.is_empty() {
        return Ok(());
    }
    // libfabric will point into this code, so if it is a plug-in, `dlclose` must not unmap it.
    if let Some(file) = crate::library::file_of(redirect as *const c_void) {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        // SAFETY: with `RTLD_NOLOAD`, nothing is loaded or run.
        unsafe { libc::dlopen(file.as_ptr(), flags) };
    }
    // SAFETY: passed on from the caller.
    let object = unsafe { Object::holding(address as usize) }.ok_or(io::ErrorKind::NotFound)?;
    // Two threads must not change one page's protection at once.
    crate::as_guest(|| {
        object.imports().try_for_each(|(name, slot)| match replacement(name) {
            // SAFETY: each replacement has the signature of the function that it is named after.
            Some(function) => unsafe { object.replace(slot, function) },
            None => Ok(()),
        })
    })
}
