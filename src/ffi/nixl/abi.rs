//! The functions that the shim calls. `nixl/multirail.h` declares the same.
//!
//! Those that give a [`Status`] have printed the cause of a failure, since NIXL shows only the code.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::agent::{Agent, print};
use super::release;
use super::transfer::{Far, Near, Range, Transfer};
use crate::api::{Token, Verb};
use crate::error::{ErrorKind, Result};

/// `multirail_nixl`.
#[repr(C)]
pub struct Table {
    check_release: extern "C" fn() -> Status,
    start: extern "C" fn(Text<'_>, Text<'_>, Out<'_, Agent>) -> Status,
    stop: extern "C" fn(Box<Agent>) -> Status,
    address: extern "C" fn(&Agent, Sink),
    add_peer: extern "C" fn(&Agent, Text<'_>, Text<'_>) -> Status,
    connect: extern "C" fn(&Agent, Text<'_>) -> Status,
    remove_peer: extern "C" fn(&Agent, Text<'_>) -> Status,
    register: unsafe extern "C" fn(&Agent, *mut u8, usize, bool, Out<'_, Near>) -> Status,
    deregister: extern "C" fn(Option<Box<Near>>) -> Status,
    token: extern "C" fn(&Near, Sink),
    load_own: extern "C" fn(&Near) -> Box<Far>,
    load: extern "C" fn(Text<'_>, usize, Out<'_, Far>) -> Status,
    unload: extern "C" fn(Option<Box<Far>>),
    prepare: extern "C" fn(
        &Agent,
        Text<'_>,
        bool,
        List<'_, Range<'_, Near>>,
        List<'_, Range<'_, Far>>,
        Out<'_, Transfer>,
    ) -> Status,
    post: extern "C" fn(&Agent, &mut Transfer, Option<&Text<'_>>) -> Status,
    test: extern "C" fn(&mut Transfer) -> Status,
    release: extern "C" fn(Option<Box<Transfer>>) -> Status,
    notify: extern "C" fn(&Agent, Text<'_>, Text<'_>) -> Status,
    take_notices: extern "C" fn(&Agent, Sink) -> Status,
}

/// The one table.
pub const TABLE: Table = Table {
    check_release,
    start,
    stop,
    address,
    add_peer,
    connect,
    remove_peer,
    register,
    deregister,
    token,
    load_own,
    load,
    unload,
    prepare,
    post,
    test,
    release,
    notify,
    take_notices,
};

/// `nixl_status_t`, as far as we give it.
#[derive(Clone, Copy)]
#[repr(i32)]
enum Status {
    InProgress = 1,
    Success = 0,
    InvalidParameter = -2,
    Backend = -3,
    NotAllowed = -6,
    RemoteDisconnect = -10,
    Cancelled = -11,
}

type Out<'a, T> = &'a mut MaybeUninit<Box<T>>;

/// `multirail_list_t`. Its maker vouches for the elements during `'a`.
#[repr(C)]
struct List<'a, T> {
    start: *const T,
    len: usize,
    life: PhantomData<&'a [T]>,
}

type Text<'a> = List<'a, u8>;

impl<'a, T> List<'a, T> {
    fn of(elements: &'a [T]) -> Self {
        Self { start: elements.as_ptr(), len: elements.len(), life: PhantomData }
    }

    fn get(&self) -> &'a [T] {
        // SAFETY: its maker vouches for the elements, if it has any.
        if self.len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.start, self.len) } }
    }
}

/// `multirail_sink_t`: takes a name, which may be empty, and a text.
#[repr(C)]
struct Sink {
    context: *mut c_void,
    take: extern "C" fn(*mut c_void, Text<'_>, Text<'_>),
}

impl Sink {
    fn give(&self, name: &[u8], text: &[u8]) {
        (self.take)(self.context, List::of(name), List::of(text));
    }
}

/// Runs the body of a call that does `what`, and never unwinds.
fn entry_with(what: &str, body: impl FnOnce() -> Result<Status>) -> Status {
    // The panic hook has printed the message and its place.
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Ok(Status::Backend)).unwrap_or_else(|error| {
        print(&format!("{what} failed: {error}"));
        match error.kind() {
            ErrorKind::PeerLost => Status::RemoteDisconnect,
            ErrorKind::InvalidInput => Status::InvalidParameter,
            ErrorKind::Denied => Status::NotAllowed,
            ErrorKind::Cancelled => Status::Cancelled,
            _ => Status::Backend,
        }
    })
}

fn entry(what: &str, body: impl FnOnce() -> Result<()>) -> Status {
    entry_with(what, || body().map(|()| Status::Success))
}

fn make<T>(what: &str, out: Out<'_, T>, body: impl FnOnce() -> Result<T>) -> Status {
    entry(what, || body().map(|made| _ = out.write(Box::new(made))))
}

fn end<T>(what: &str, value: T) -> Status {
    entry(what, || {
        drop(value);
        Ok(())
    })
}

fn parse(text: &Text<'_>) -> Result<Token> {
    String::from_utf8_lossy(text.get()).parse()
}

extern "C" fn check_release() -> Status {
    entry("loading the back end", release::check)
}

extern "C" fn start(name: Text<'_>, device: Text<'_>, out: Out<'_, Agent>) -> Status {
    make("starting the back end", out, || Agent::start(name.get(), &String::from_utf8_lossy(device.get())))
}

extern "C" fn stop(agent: Box<Agent>) -> Status {
    end("stopping the back end", agent)
}

extern "C" fn address(agent: &Agent, sink: Sink) {
    sink.give(&[], agent.address().to_string().as_bytes());
}

extern "C" fn add_peer(agent: &Agent, name: Text<'_>, address: Text<'_>) -> Status {
    entry("adding an agent", || agent.add_peer(name.get(), parse(&address)?).and_then(|()| agent.connect(name.get())))
}

extern "C" fn connect(agent: &Agent, name: Text<'_>) -> Status {
    entry("connecting", || agent.connect(name.get()))
}

extern "C" fn remove_peer(agent: &Agent, name: Text<'_>) -> Status {
    entry("removing an agent", || {
        agent.remove_peer(name.get());
        Ok(())
    })
}

/// # Safety
/// The range stays allocated until it is deregistered.
unsafe extern "C" fn register(agent: &Agent, start: *mut u8, len: usize, on_gpu: bool, out: Out<'_, Near>) -> Status {
    // SAFETY: the caller's promise.
    make("registering memory", out, || unsafe { agent.register(start, len, on_gpu) })
}

extern "C" fn deregister(memory: Option<Box<Near>>) -> Status {
    end("deregistering memory", memory)
}

extern "C" fn token(memory: &Near, sink: Sink) {
    sink.give(&[], memory.far.token.to_string().as_bytes());
}

extern "C" fn load_own(memory: &Near) -> Box<Far> {
    Box::new(memory.far.clone())
}

extern "C" fn load(token: Text<'_>, start: usize, out: Out<'_, Far>) -> Status {
    make("loading an agent's memory", out, || Ok(Far { token: parse(&token)?, start }))
}

extern "C" fn unload(_: Option<Box<Far>>) {}

extern "C" fn prepare(
    agent: &Agent,
    peer: Text<'_>,
    writes: bool,
    local: List<'_, Range<'_, Near>>,
    remote: List<'_, Range<'_, Far>>,
    out: Out<'_, Transfer>,
) -> Status {
    let verb = if writes { Verb::Write } else { Verb::Read };
    make("preparing a transfer", out, || Transfer::new(agent.peer(peer.get())?, verb, local.get(), remote.get()))
}

extern "C" fn post(agent: &Agent, transfer: &mut Transfer, notice: Option<&Text<'_>>) -> Status {
    entry_with("a transfer", || {
        transfer.post(notice.map(|text| agent.sign(text.get())).as_deref())?;
        progress(transfer)
    })
}

extern "C" fn test(transfer: &mut Transfer) -> Status {
    entry_with("a transfer", || progress(transfer))
}

fn progress(transfer: &mut Transfer) -> Result<Status> {
    transfer.test().map_or(Ok(Status::InProgress), |result| result.map(|()| Status::Success))
}

extern "C" fn release(transfer: Option<Box<Transfer>>) -> Status {
    end("releasing a transfer", transfer)
}

extern "C" fn notify(agent: &Agent, peer: Text<'_>, text: Text<'_>) -> Status {
    entry("a notice", || agent.notify(peer.get(), text.get()))
}

extern "C" fn take_notices(agent: &Agent, sink: Sink) -> Status {
    entry("taking notices", || agent.take_notices(|sender, text| sink.give(sender, text)))
}
