//! Tells NCCL's profiler of each stripe that is sent.
//!
//! The actors only queue the events. `test` passes them on, from NCCL's own thread and while the request is open,
//! since after an abort NCCL frees what the events hang under.

use std::env;
use std::ffi::{c_int, c_void};
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use crossbeam_channel::{Receiver, Sender};
use libloading::os::unix::{Library, RTLD_LAZY};
use rustc_hash::FxHashMap;

use crate::api::{StripeEvent, StripeWatch};

/// `ncclProfilerCallback_t`: the event, the action, the request's handle, the kind of the description, and that.
pub(super) type Callback =
    unsafe extern "C" fn(&mut *mut c_void, c_int, *const c_void, i64, *const Description) -> c_int;

const START: c_int = 0;
const STOP: c_int = 1;
/// InfiniBand's, in version 1. A profiler shows only kinds that it knows, and this one fits a stripe.
const KIND: i64 = 1 << 16 | 1;
const RDMA_WRITE_WITH_IMMEDIATE: c_int = 1;
/// The most events of one comm that wait for a `test`.
const EVENTS_MAX: usize = 4096;

static CALLBACK: ArcSwapOption<Callback> = ArcSwapOption::const_empty();

/// `ncclProfilerNetIbDescr_v1_t`.
#[repr(C)]
pub(super) struct Description {
    is_queue_pair: u8,
    _padding: [u8; 7],
    /// `device`.
    rail: c_int,
    /// `wr_id`.
    stripe: u64,
    opcode: c_int,
    queue_pair: c_int,
    len: usize,
}

/// Each `init` brings one, whether or not there is a profiler.
pub(super) fn install(callback: Option<Callback>) {
    CALLBACK.store(callback.map(Arc::new));
}

/// NCCL loads the one that its variable names, or else looks for this file. It does so before it connects.
fn may_be_loaded() -> bool {
    match env::var_os("NCCL_PROFILER_PLUGIN") {
        Some(name) => !name.eq_ignore_ascii_case("none"),
        // SAFETY: this only finds a library that is loaded already, so none of its code runs.
        None => unsafe { Library::open(Some("libnccl-profiler.so"), RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok(),
    }
}

/// An event, after the number of its send.
type Report = (u64, StripeEvent);

/// The open events of one comm that sends.
pub(super) struct Profile {
    callback: Callback,
    events: (Sender<Report>, Receiver<Report>),
    last_send: u64,
    sends: FxHashMap<u64, Send>,
}

struct Send {
    /// NCCL's, for the request.
    handle: *const c_void,
    /// The profiler's event for each stripe that is under way.
    stripes: FxHashMap<u64, *mut c_void>,
}

impl Profile {
    pub(super) fn if_wanted() -> Option<Self> {
        let callback = *CALLBACK.load_full().filter(|_| may_be_loaded())?;
        Some(Self {
            callback,
            events: crossbeam_channel::bounded(EVENTS_MAX),
            last_send: 0,
            sends: FxHashMap::default(),
        })
    }

    /// `handle` is not NULL.
    pub(super) fn watch(&mut self, handle: *const c_void) -> Arc<StripeWatch> {
        self.last_send += 1;
        self.sends.insert(self.last_send, Send { handle, stripes: FxHashMap::default() });
        Arc::new(StripeWatch { send: self.last_send, events: self.events.0.clone() })
    }

    /// Passes on the events of all sends, and then ends those of the one that is `over`.
    ///
    /// # Safety
    /// The handles of the sends that are not yet over must still be valid.
    pub(super) unsafe fn report(&mut self, over: Option<u64>) {
        let callback = self.callback;
        // SAFETY: the event is one that the profiler has started and not stopped, which is all that a stop looks at.
        let stop = |mut event| _ = unsafe { callback(&mut event, STOP, std::ptr::null(), 0, std::ptr::null()) };
        for (send, event) in self.events.1.try_iter() {
            let Some(Send { handle, stripes }) = self.sends.get_mut(&send) else { continue };
            let (StripeEvent::Started { stripe, .. } | StripeEvent::Confirmed { stripe }) = event;
            stripes.remove(&stripe).into_iter().for_each(stop);
            if let StripeEvent::Started { rail, len, .. } = event {
                let (rail, opcode, mut started) =
                    (rail.index() as c_int, RDMA_WRITE_WITH_IMMEDIATE, std::ptr::null_mut());
                let description =
                    Description { is_queue_pair: 1, _padding: [0; 7], rail, stripe, opcode, queue_pair: 0, len };
                // SAFETY: the caller's promise; and the description is read only during the call.
                unsafe { callback(&mut started, START, *handle, KIND, &description) };
                stripes.extend((!started.is_null()).then_some((stripe, started)));
            }
        }
        over.and_then(|send| self.sends.remove(&send))
            .into_iter()
            .flat_map(|it| it.stripes.into_values())
            .for_each(stop);
    }
}
