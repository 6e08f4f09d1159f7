//! The functions that the shim calls. `openmpi/multirail.h` declares the same.
//!
//! Those that give a `c_int` give 0 or an MPI error code. A request that is posted is reported once
//! by `poll`, and its memory must stay until then or until `stop`.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use super::context::{Cookie, Finished};
use super::host::{ADDRESS_MAX, Host, NO_PEER};
use super::memory::{Gpu, Memory};
use super::rank::Rank;
use crate::api::{Claimed, Envelope, Pattern, Status};
use crate::error::ErrorKind;

/// `multirail_mpi`.
#[repr(C)]
pub struct Table {
    start: extern "C" fn(&Host, u32, u32, &mut MaybeUninit<[u8; ADDRESS_MAX]>, Out<'_, usize>) -> Option<Box<Rank>>,
    stop: extern "C" fn(Box<Rank>),
    send_now: unsafe extern "C" fn(&Rank, &Label, *const u8, usize, &mut bool) -> c_int,
    send: unsafe extern "C" fn(&Rank, &Label, &Memory, bool, Cookie) -> c_int,
    receive: unsafe extern "C" fn(&Rank, &Label, &Memory, Cookie) -> c_int,
    probe: extern "C" fn(&Rank, &Label, &mut bool, Out<'_, Outcome>, Option<Out<'_, Box<Claim>>>) -> c_int,
    receive_claimed: unsafe extern "C" fn(&Rank, Box<Claim>, &Memory, Cookie) -> c_int,
    cancel: extern "C" fn(&Rank, u64, Cookie) -> c_int,
    discard: extern "C" fn(&Rank, u64) -> c_int,
    unregistered_max: extern "C" fn(&Rank, bool) -> usize,
    reaches: extern "C" fn(&Rank, u64, &Gpu) -> bool,
    unmapped: extern "C" fn(&Rank, usize, usize),
    poll: unsafe extern "C" fn(&Rank, *mut Outcome, usize) -> usize,
}

/// The one table.
pub const TABLE: Table = Table {
    start,
    stop,
    send_now,
    send,
    receive,
    probe,
    receive_claimed,
    cancel,
    discard,
    unregistered_max,
    reaches,
    unmapped,
    poll,
};

type Out<'a, T> = &'a mut MaybeUninit<T>;

/// `multirail_label_t`: what a message is sent under, or looked for by.
#[repr(C)]
struct Label {
    communicator: u64,
    /// The process at the other end. `NO_PEER` is any source.
    peer: u32,
    /// The sender's rank in the communicator.
    source: i32,
    tag: i32,
    any_tag: bool,
}

/// `multirail_outcome_t`.
#[repr(C)]
struct Outcome {
    request: Cookie,
    len: usize,
    /// More than `len` if the message was truncated.
    total: usize,
    source: i32,
    tag: i32,
    error: c_int,
    cancelled: bool,
}

const _: () = assert!(size_of::<Label>() == 24 && size_of::<Outcome>() == 40);

/// `multirail_claim_t`: a message that a matched probe has taken.
struct Claim {
    communicator: u64,
    peer: u32,
    message: Claimed,
}

impl Label {
    fn pattern(&self) -> Pattern {
        let peer = Some(self.peer).filter(|&peer| peer != NO_PEER);
        let (source, tag) = (peer.map(|_| self.source as u32), (!self.any_tag).then_some(self.tag));
        Pattern { context: self.communicator, source, tag, peer }
    }

    fn envelope(&self) -> Envelope {
        Envelope { context: self.communicator, source: self.source as u32, tag: self.tag }
    }
}

impl Outcome {
    /// With `MPI_ANY_SOURCE` and `MPI_ANY_TAG`, as in an empty status.
    const EMPTY: Self = Self { request: 0, len: 0, total: 0, source: -1, tag: -1, error: 0, cancelled: false };

    fn of(status: Status) -> Self {
        Self { len: status.len, total: status.total, source: status.source as i32, tag: status.tag, ..Self::EMPTY }
    }
}

/// Gives the rank and its address, or reports why not. Processes are numbered below `peers`, and this is `own`.
extern "C" fn start(
    host: &Host,
    own: u32,
    peers: u32,
    address: Out<'_, [u8; ADDRESS_MAX]>,
    address_len: Out<'_, usize>,
) -> Option<Box<Rank>> {
    let mut started = None;
    host.entry(NO_PEER, || {
        let (rank, bytes) = Rank::start(*host, own, peers)?;
        address.write([0; ADDRESS_MAX])[..bytes.len()].copy_from_slice(&bytes);
        address_len.write(bytes.len());
        started = Some(Box::new(rank));
        Ok(())
    });
    started
}

/// Waits, for a bounded time, until completed sends have arrived, and joins the threads.
extern "C" fn stop(rank: Box<Rank>) {
    let host = rank.host;
    host.entry(NO_PEER, || {
        drop(rank);
        Ok(())
    });
}

/// Sends host memory with no request, if that can complete at once.
unsafe extern "C" fn send_now(rank: &Rank, label: &Label, start: *const u8, len: usize, is_sent: &mut bool) -> c_int {
    rank.host.entry(label.peer, || {
        // SAFETY: the shim vouches for the memory.
        *is_sent =
            unsafe { rank.context_of(label.communicator).group.send_now(label.peer, label.envelope(), start, len) }?;
        Ok(())
    })
}

unsafe extern "C" fn send(rank: &Rank, label: &Label, memory: &Memory, synchronous: bool, cookie: Cookie) -> c_int {
    rank.host.entry(label.peer, || {
        let context = rank.context_of(label.communicator);
        // SAFETY: the shim keeps the memory until the request is reported.
        let lent = unsafe { memory.lend(context, false) }?;
        context.watch(context.group.send_lent(label.peer, label.envelope(), lent, synchronous)?, label.peer, cookie);
        Ok(())
    })
}

unsafe extern "C" fn receive(rank: &Rank, label: &Label, memory: &Memory, cookie: Cookie) -> c_int {
    rank.host.entry(label.peer, || {
        let context = rank.context_of(label.communicator);
        // SAFETY: the shim keeps the memory until the request is reported.
        let lent = unsafe { memory.lend(context, true) }?;
        context.watch(context.group.recv_lent(label.pattern(), lent)?, label.peer, cookie);
        Ok(())
    })
}

/// With `claim`, a match is taken for `receive_claimed`. Only `found` is set if there is none.
extern "C" fn probe(
    rank: &Rank,
    label: &Label,
    found: &mut bool,
    outcome: Out<'_, Outcome>,
    claim: Option<Out<'_, Box<Claim>>>,
) -> c_int {
    rank.host.entry(label.peer, || {
        let group = &rank.context_of(label.communicator).group;
        let status = match claim {
            None => group.probe_now(label.pattern())?,
            Some(claim) => group.claim_now(label.pattern())?.map(|(status, message)| {
                claim.write(Box::new(Claim { communicator: label.communicator, peer: label.peer, message }));
                status
            }),
        };
        *found = status.map(|status| outcome.write(Outcome::of(status))).is_some();
        Ok(())
    })
}

unsafe extern "C" fn receive_claimed(rank: &Rank, claim: Box<Claim>, memory: &Memory, cookie: Cookie) -> c_int {
    let Claim { communicator, peer, message } = *claim;
    rank.host.entry(peer, || {
        let context = rank.context_of(communicator);
        // SAFETY: the shim keeps the memory until the request is reported.
        let lent = unsafe { memory.lend(context, true) }?;
        context.watch(context.group.recv_claimed_lent(message, lent)?, peer, cookie);
        Ok(())
    })
}

/// The request is reported either way. One that has been reported already is left alone.
extern "C" fn cancel(rank: &Rank, communicator: u64, cookie: Cookie) -> c_int {
    rank.host.entry(NO_PEER, || rank.context_of(communicator).cancel(cookie))
}

/// Drops the messages that have come for a communicator, but for those of collectives.
extern "C" fn discard(rank: &Rank, communicator: u64) -> c_int {
    rank.host.entry(NO_PEER, || {
        let any = Pattern { context: communicator, source: None, tag: None, peer: None };
        while rank.context_of(communicator).group.claim_now(any)?.is_some() {}
        Ok(())
    })
}

extern "C" fn unregistered_max(rank: &Rank, is_local: bool) -> usize {
    rank.unregistered_max(is_local)
}

/// Whether a request on the communicator can be given this GPU memory.
extern "C" fn reaches(rank: &Rank, communicator: u64, gpu: &Gpu) -> bool {
    let mut is_reached = false;
    rank.host.entry(NO_PEER, || {
        is_reached = gpu.is_reached(rank.context_of(communicator));
        Ok(())
    });
    is_reached
}

/// Any thread may call this, even from within `malloc`.
extern "C" fn unmapped(rank: &Rank, start: usize, len: usize) {
    rank.unmapped(start..start.saturating_add(len));
}

/// Makes progress, and gives the number of outcomes that it has written.
unsafe extern "C" fn poll(rank: &Rank, outcomes: *mut Outcome, room: usize) -> usize {
    let mut count = 0;
    let report = |Finished { cookie, peer, result }| {
        let outcome = match result {
            Ok(status) => Outcome::of(status),
            Err(error) if error.kind() == ErrorKind::Cancelled => Outcome { cancelled: true, ..Outcome::EMPTY },
            Err(error) => Outcome { error: rank.host.fail(peer, &error.to_string()), ..Outcome::EMPTY },
        };
        // SAFETY: the shim has room for as many as `Rank::poll` reports.
        unsafe { outcomes.add(count).write(Outcome { request: cookie, ..outcome }) };
        count += 1;
    };
    rank.host.entry(NO_PEER, || {
        rank.poll(room, report);
        Ok(())
    });
    count
}
