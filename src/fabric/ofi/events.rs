//! The event queue. efa reports there the errors that belong to none of our operations, and aborts
//! the process if an endpoint has no such queue. A peer can cause one by closing in mid-write.

use std::{mem, ptr};

use libfabric_sys::{self as sys, fid, fid_eq, fid_fabric};

use super::object::{Object, failure};
use crate::error::{Error, Result};

pub(super) struct EventQueue(Object<fid_eq>);

impl EventQueue {
    /// # Safety
    /// The result must be dropped before `fabric`.
    pub(super) unsafe fn open(fabric: &Object<fid_fabric>) -> Result<Self> {
        let fabric = fabric.as_ptr();
        // SAFETY: zeroes ask for the provider's size and no wait object. The caller vouches for the order.
        unsafe {
            let mut attributes = mem::zeroed();
            Object::open("fi_eq_open", |out| ((*(*fabric).ops).eq_open)(fabric, &mut attributes, out, ptr::null_mut()))
        }
        .map(Self)
    }

    pub(super) fn fid(&self) -> *mut fid {
        self.0.fid()
    }

    /// Nothing that is bound to the queue has any other kind of event.
    pub(super) fn read_error(&mut self) -> Option<Error> {
        let queue = self.0.as_ptr();
        // SAFETY: the queue is open. Zeroes are a valid entry, and ask for no provider data.
        let entry = unsafe {
            let mut entry: sys::fi_eq_err_entry = mem::zeroed();
            (((*(*queue).ops).readerr)(queue, &mut entry, 0) > 0).then_some(entry)
        }?;
        Some(failure(&format!("the provider's own work (its code {})", entry.prov_errno), entry.err))
    }
}
