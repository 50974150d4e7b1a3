//! The queues on which an endpoint reports.

use std::os::fd::RawFd;
use std::ptr::null_mut;

use libfabric_sys as sys;

use super::domain::Parents;
use super::{Fid, Padded, check};
use crate::ofi::calls::{Call, Errno};

/// Errors are rare and nothing waits for them, so most polls skip their queue.
const POLLS_PER_DRAIN: u8 = 64;

/// A completion queue, and the way to sleep on it.
pub(super) struct Queue {
    pub cq: Fid<sys::fid_cq>,
    pub wait_set: Option<Fid<sys::fid_wait>>,
    pub descriptor: Option<RawFd>,
}

impl Queue {
    /// The caller keeps `parents` for as long as the queue.
    pub fn open(parents: &Parents, size: usize, wait_obj: sys::fi_wait_obj) -> Call<Self> {
        // SAFETY: the parents are open and the attributes valid. Only a descriptor is asked for,
        // so `FI_GETWAIT` stores an `int`.
        unsafe {
            let mut attr =
                Padded(sys::fi_wait_attr { wait_obj: sys::FI_WAIT_FD, flags: 0 }, [0; 8]);
            let open = |out| sys::fi_wait_open(parents.fabric.get(), &mut attr.0, out);
            let wait_set = (wait_obj == sys::FI_WAIT_SET).then(|| Fid::open(open)).transpose()?;

            let mut attr = Padded::<sys::fi_cq_attr>::default();
            (attr.0.size, attr.0.format, attr.0.wait_obj) = (size, sys::FI_CQ_FORMAT_MSG, wait_obj);
            attr.0.wait_set = wait_set.as_ref().map_or(null_mut(), Fid::get);
            let domain = parents.domain.get();
            let cq = Fid::open(|out| sys::fi_cq_open(domain, &mut attr.0, out, null_mut()))?;

            let mut queue = Self { cq, wait_set, descriptor: None };
            if wait_obj != sys::FI_WAIT_NONE {
                let mut descriptor: RawFd = -1;
                let object = queue.wait_set.as_ref().map_or(queue.cq.fid(), Fid::fid);
                let out = (&raw mut descriptor).cast();
                check(sys::fi_control(object, sys::FI_GETWAIT as i32, out))?;
                queue.descriptor = Some(descriptor).filter(|&descriptor| descriptor >= 0);
            }
            Ok(queue)
        }
    }
}

/// An event queue, for the errors that belong to no operation of ours.
pub(super) struct Events {
    pub eq: Fid<sys::fid_eq>,
    polls: u8,
}

impl Events {
    /// The caller keeps `parents` for as long as the queue.
    pub fn open(parents: &Parents) -> Call<Self> {
        let mut attr = Padded::<sys::fi_eq_attr>::default();
        attr.0.wait_obj = sys::FI_WAIT_NONE;
        let fabric = parents.fabric.get();
        // SAFETY: the fabric is open, and the attributes are valid.
        let eq = unsafe { Fid::open(|out| sys::fi_eq_open(fabric, &mut attr.0, out, null_mut())) }?;
        Ok(Self { eq, polls: 0 })
    }

    pub fn drain_now_and_then(&mut self) {
        self.polls = (self.polls + 1) % POLLS_PER_DRAIN;
        if self.polls > 0 {
            return;
        }
        while let Some(error) = self.next_error() {
            crate::log_later!(Info, "the provider could not serve a peer: {error}");
        }
    }

    pub fn next_error(&mut self) -> Option<Errno> {
        let mut entry = Padded::<sys::fi_eq_err_entry>::default();
        // SAFETY: the queue is open. With a zero `err_data_size`, only the entry is written.
        let count = unsafe { sys::fi_eq_readerr(self.eq.get(), &mut entry.0, 0) };
        (count > 0).then(|| Errno(entry.0.err.saturating_abs()))
    }
}
