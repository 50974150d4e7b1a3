//! A domain and its memory regions. Children keep their parents open.

use std::mem::ManuallyDrop;
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, Mutex, MutexGuard};

use libfabric_sys as sys;

use super::{Fid, Info, check, failed};
use crate::error::Result;
use crate::lock;
use crate::ofi::calls::{Access, Call, Domain, MemoryRegion};
use crate::ofi::providers::Provider;

/// What an endpoint and its regions share. The fields close in this order.
pub(super) struct Parents {
    pub domain: Fid<sys::fid_domain>,
    pub fabric: Fid<sys::fid_fabric>,
    pub info: Info,
    lock: Option<Mutex<()>>,
    mr_flags: u64,
}

impl Parents {
    pub fn open(info: Info, provider: &Provider) -> Result<Arc<Self>> {
        // SAFETY: the info is from `fi_getinfo`, and each parent outlives its child.
        unsafe {
            let attr = (*info.get()).fabric_attr;
            let fabric = Fid::open(|out| (info.library.fabric)(attr, out, null_mut()))
                .map_err(failed("fi_fabric"))?;
            let domain = Fid::open(|out| sys::fi_domain(fabric.get(), info.get(), out, null_mut()))
                .map_err(failed("fi_domain"))?;
            if provider.name == "cxi" {
                super::cxi::prepare(domain.fid())?;
            }
            let lock = provider.needs_lock.then(Mutex::default);
            Ok(Arc::new(Self { domain, fabric, info, lock, mr_flags: provider.mr_flags }))
        }
    }

    /// Held across each call that may use the provider's table of regions, if it has no lock.
    #[inline]
    pub fn exclude(&self) -> Option<MutexGuard<'_, ()>> {
        self.lock.as_ref().map(lock)
    }
}

pub(crate) struct RealDomain {
    pub(super) parents: Arc<Parents>,
    /// The address of the endpoint's `fid`, which may have closed.
    pub(super) endpoint: usize,
}

impl Domain for RealDomain {
    type Region = RealRegion;

    unsafe fn mr_reg(&self, memory: NonNull<[u8]>, access: Access, key: u64) -> Call<RealRegion> {
        let access = u64::from(match access {
            Access::RemoteRead => sys::FI_REMOTE_READ,
            Access::Read => sys::FI_READ,
            Access::Messages => sys::FI_SEND | sys::FI_RECV,
        });
        let (domain, start, len) =
            (self.parents.domain.get(), memory.as_ptr().cast(), memory.len());
        let (flags, _alone) = (self.parents.mr_flags, self.parents.exclude());
        // SAFETY: the caller keeps the memory, and the region keeps the domain.
        let region = unsafe {
            Fid::open(|out| {
                sys::fi_mr_reg(domain, start, len, access, 0, key, flags, out, null_mut())
            })
        }?;
        Ok(RealRegion { region: ManuallyDrop::new(region), parents: self.parents.clone() })
    }

    unsafe fn mr_bind(&self, region: &mut RealRegion) -> Call {
        let endpoint = std::ptr::with_exposed_provenance_mut(self.endpoint);
        // SAFETY: the caller keeps the endpoint open.
        check(unsafe { sys::fi_mr_bind(region.region.get(), endpoint, 0) }).map(drop)
    }
}

pub(crate) struct RealRegion {
    region: ManuallyDrop<Fid<sys::fid_mr>>,
    parents: Arc<Parents>,
}

impl MemoryRegion for RealRegion {
    fn enable(&mut self) -> Call {
        // SAFETY: the region is open.
        check(unsafe { sys::fi_enable(self.region.fid()) }).map(drop)
    }

    fn key(&self) -> u64 {
        // SAFETY: the region is open.
        unsafe { (*self.region.get()).key }
    }

    fn descriptor(&self) -> usize {
        // SAFETY: the region is open.
        unsafe { (*self.region.get()).mem_desc }.expose_provenance()
    }
}

impl Drop for RealRegion {
    fn drop(&mut self) {
        let _alone = self.parents.exclude();
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.region) };
    }
}
