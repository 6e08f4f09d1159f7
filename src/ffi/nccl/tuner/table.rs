//! The tuner's function tables, and their entries.

use std::ffi::{c_char, c_int, c_void};
use std::{ptr, slice};

use super::super::logger::{self, LogFunction};
use super::super::name;
use super::super::status::{Failure, Outcome, Size, Status, entry, put};
use super::super::table::{ABSENT, Entry};
use super::Tuner;

/// `ncclTuner_vN_t`. Only version 6 is read to its end.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct TunerTable {
    name: *const c_char,
    init: Entry,
    get_coll_info: Entry,
    finalize: Entry,
    get_chunk_size: Entry,
}

// SAFETY: the pointers lead to code and to the name, and nothing is written through them.
unsafe impl Sync for TunerTable {}

/// `ncclTunerPlugin_v2`.
pub static TUNER_V2: TunerTable = TunerTable {
    name: name::NAME,
    init: init_v2 as Entry,
    get_coll_info: get_coll_info_v2 as Entry,
    finalize: finalize as Entry,
    get_chunk_size: ABSENT,
};

/// `ncclTunerPlugin_v3`.
pub static TUNER_V3: TunerTable = TunerTable { get_coll_info: get_coll_info_v3 as Entry, ..TUNER_V2 };

/// `ncclTunerPlugin_v4`.
pub static TUNER_V4: TunerTable = TunerTable { get_coll_info: get_coll_info_v4::<true> as Entry, ..TUNER_V2 };

/// `ncclTunerPlugin_v5`.
pub static TUNER_V5: TunerTable = TunerTable { init: init_v5 as Entry, ..TUNER_V4 };

/// `ncclTunerPlugin_v6`.
pub static TUNER_V6: TunerTable = TunerTable {
    get_coll_info: get_coll_info_v4::<false> as Entry,
    get_chunk_size: get_chunk_size as Entry,
    ..TUNER_V5
};

/// # Safety
/// `out` is NULL or valid for a write.
unsafe fn init(out: *mut *mut Tuner, log: Option<LogFunction>, make: impl FnOnce() -> Outcome<Tuner>) -> Status {
    logger::install(log);
    // SAFETY: the caller's promise; `out` is written a second time only if the first has succeeded.
    entry("tuner init", || unsafe {
        put("context", out, ptr::null_mut())?;
        out.write(Box::into_raw(Box::new(make()?)));
        Ok(())
    })
}

unsafe extern "C" fn init_v2(ranks: usize, hosts: usize, log: Option<LogFunction>, out: *mut *mut Tuner) -> Status {
    // SAFETY: NCCL's contract.
    unsafe { init(out, log, || Tuner::new(None, ranks, hosts)) }
}

unsafe extern "C" fn init_v5(
    out: *mut *mut Tuner,
    comm_id: u64,
    ranks: usize,
    hosts: usize,
    log: Option<LogFunction>,
    _domains: *const c_void,
    _constants: *mut c_void,
) -> Status {
    // SAFETY: NCCL's contract.
    unsafe { init(out, log, || Tuner::new(Some(comm_id), ranks, hosts)) }
}

unsafe extern "C" fn finalize(tuner: *mut Tuner) -> Status {
    entry("tuner finalize", || {
        // SAFETY: by NCCL's contract this came from `init`, and is not used again.
        drop((!tuner.is_null()).then(|| unsafe { Box::from_raw(tuner) }));
        Ok(())
    })
}

/// # Safety
/// `tuner` is NULL, or came from `init` and stays open for `'a`.
unsafe fn open<'a>(tuner: *const Tuner) -> Outcome<&'a Tuner> {
    // SAFETY: the caller's promise.
    unsafe { tuner.as_ref() }.ok_or_else(|| Failure::null("context"))
}

unsafe extern "C" fn get_coll_info_v2(
    tuner: *const Tuner,
    collective: c_int,
    bytes: usize,
    _has_coll_net: c_int,
    _has_nvls: c_int,
    _batched: c_int,
    algorithm: *mut c_int,
    protocol: *mut c_int,
    channels: *mut c_int,
) -> Status {
    // SAFETY: NCCL's contract.
    entry("getCollInfo", || unsafe {
        let tuner = open(tuner)?;
        let choices = tuner.choose(collective, bytes).map_or([None; 3], |it| [it.algorithm, it.protocol, it.channels]);
        tuner.note_connected();
        let mut outputs = [algorithm, protocol, channels].into_iter().zip(choices);
        outputs.try_for_each(|(out, choice)| choice.map_or(Ok(()), |it| put("an output", out, it as c_int)))
    })
}

unsafe extern "C" fn get_coll_info_v3(
    tuner: *const Tuner,
    collective: c_int,
    bytes: usize,
    batched: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    channels: *mut c_int,
) -> Status {
    // SAFETY: the same contract.
    unsafe { get_coll_info_v4::<true>(tuner, collective, bytes, batched, costs, algorithms, protocols, 0, channels) }
}

/// `IS_LAST` if the version has no later call about a collective.
unsafe extern "C" fn get_coll_info_v4<const IS_LAST: bool>(
    tuner: *const Tuner,
    collective: c_int,
    bytes: usize,
    _batched: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    _is_registered: c_int,
    channels: *mut c_int,
) -> Status {
    entry("getCollInfo", || {
        let (algorithms, protocols) = (algorithms.bytes()?, protocols.bytes()?);
        if costs.is_null() {
            return Err(Failure::null("collCostTable"));
        }
        // SAFETY: NCCL's contract, by which the table is one flat array, whatever its declaration says.
        let (tuner, costs) = unsafe { (open(tuner)?, slice::from_raw_parts_mut(costs, algorithms * protocols)) };
        let chosen = tuner.tune(collective, bytes, costs, protocols);
        if IS_LAST {
            tuner.note_connected();
        }
        // SAFETY: NCCL's contract.
        chosen.map_or(Ok(()), |count| unsafe { put("nChannels", channels, count as c_int) })
    })
}

/// NCCL asks as it launches a collective, by when that has its connections. The size is left as it is.
unsafe extern "C" fn get_chunk_size(
    tuner: *const Tuner,
    _collective: c_int,
    _bytes: usize,
    _algorithm: c_int,
    protocol: c_int,
    _channels: c_int,
    _size: *mut usize,
) -> Status {
    entry("getChunkSize", || {
        // SAFETY: NCCL's contract.
        let tuner = unsafe { open(tuner) }?;
        tuner.note_connected();
        tuner.check(protocol)
    })
}
