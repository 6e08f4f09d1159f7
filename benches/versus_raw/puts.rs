//! multirail, driven through its RMA table. A message is one or more puts, each with a signal.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};

use multirail::ffi::nccl::RMA_V14;

use crate::Result;
use crate::arena::{Arena, stride};
use crate::exchange::{Link, WINDOW};
use crate::plugin::HANDLE_BYTES;
use crate::processes::{Channel, Side};

/// A message of just this size is this many tokens, so that NCCL's 256 puts are in flight.
pub(crate) const TOKENS: usize = 32;
pub(crate) const TOKEN_BYTES: usize = 7 << 10;

const HOST_MEMORY: c_int = 1;
const INCREMENT: u32 = 1;

type Pointer = *mut c_void;

/// Calls the entry at an index of the table, with the signature that the arguments imply.
macro_rules! call {
    ($index:literal, $($argument:expr),+) => {{
        let function: extern "C" fn($(call!(@any $argument)),+) -> c_int =
            // SAFETY: each use passes the types that NCCL's header has for this entry, and arenas are never unmapped.
            unsafe { std::mem::transmute((&raw const RMA_V14).cast::<Pointer>().add($index).read()) };
        match function($($argument),+) {
            0 => Ok(()),
            code => Err(format!("entry {} of the RMA table gave error {code}", $index)),
        }
    }};
    (@any $argument:expr) => { _ };
}

/// A group of the two sides. The net table has been initialised.
pub(crate) struct Puts {
    group: Pointer,
    context: Pointer,
    other: u32,
    source: Pointer,
    target: Pointer,
    signal: (Pointer, &'static AtomicU64),
    /// The signals of the messages that have been received.
    seen: u64,
    requests: [Vec<Pointer>; WINDOW],
}

impl Puts {
    pub(crate) fn join(side: Side, channel: &Channel, outbound: &Arena, inbound: &Arena) -> Result<Self> {
        let ([mut plugin, mut listener, mut group, mut context], none) = ([null_mut(); 4] as [Pointer; 4], 0_usize);
        let mut handles = [vec![0_u8; HANDLE_BYTES], Vec::new()];
        call!(1, &raw mut plugin, 1_u64, none)?;
        call!(4, plugin, 0 as c_int, handles[0].as_mut_ptr(), &raw mut listener)?;
        handles[1] = channel.trade(&handles[0], || Ok(()))?;
        handles.rotate_left(side as usize);
        let handles = handles.each_ref().map(|handle| handle.as_ptr());
        call!(5, plugin, handles.as_ptr(), 2 as c_int, side as c_int, listener, &raw mut group)?;
        call!(12, listener)?;
        call!(6, group, [1 as c_int; 3].as_ptr(), &raw mut context)?;

        let register = |start: *mut u8, len: usize| {
            let mut handle: Pointer = null_mut();
            call!(7, group, start, len, HOST_MEMORY, 0_u64, &raw mut handle).map(|()| handle)
        };
        let (source, target) =
            (register(outbound.address(0, 0), outbound.len())?, register(inbound.address(0, 0), inbound.len())?);
        let word: &AtomicU64 = Box::leak(Box::default());
        let signal = (register(word.as_ptr().cast(), size_of::<u64>())?, word);
        Ok(Self {
            group,
            context,
            other: 1 - side as u32,
            source,
            target,
            signal,
            seen: 0,
            requests: Default::default(),
        })
    }

    pub(crate) fn close(self) -> Result<()> {
        call!(10, self.context)?;
        Ok(call!(11, self.group)?)
    }
}

fn puts_in(size: usize) -> usize {
    if size == TOKENS * TOKEN_BYTES { TOKENS } else { 1 }
}

impl Link for Puts {
    /// Tokens go back to front, so that none can merge with the last.
    fn try_send(&mut self, number: usize, size: usize) -> Result<bool> {
        let Self { context, source, target, other, .. } = *self;
        let (slot, len) = (number % WINDOW, size / puts_in(size));
        for at in (0..puts_in(size)).rev().map(|put| slot * stride(size) + put * len) {
            let (mut request, word, zero): (Pointer, _, c_int) = (null_mut(), self.signal.0, 0);
            call!(
                14,
                context,
                zero,
                at,
                source,
                len,
                at,
                target,
                other,
                0_u64,
                word,
                0_u64,
                INCREMENT,
                true,
                &raw mut request
            )?;
            self.requests[slot].insert(0, request);
        }
        Ok(true)
    }

    fn try_receive(&mut self, _: usize, _: usize) -> Result<bool> {
        Ok(true)
    }

    fn sent(&mut self, number: usize) -> Result<bool> {
        let (requests, mut done) = (&mut self.requests[number % WINDOW], 1 as c_int);
        while let Some(&oldest) = requests.last().filter(|_| done == 1) {
            call!(17, self.group, oldest, &raw mut done)?;
            requests.truncate(requests.len() - done as usize);
        }
        Ok(requests.is_empty())
    }

    fn received(&mut self, _: usize, size: usize) -> Result<bool> {
        let due = self.seen + puts_in(size) as u64;
        if self.signal.1.load(Ordering::Acquire) < due {
            self.idle()?;
        }
        let has_come = self.signal.1.load(Ordering::Acquire) >= due;
        self.seen = if has_come { due } else { self.seen };
        Ok(has_come)
    }

    fn idle(&mut self) -> Result<()> {
        Ok(call!(18, self.context)?)
    }
}
