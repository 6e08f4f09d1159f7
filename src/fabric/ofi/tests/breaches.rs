//! The stand-in catches a binding that breaks a rule. Most cases mislead ours, by editing its offer.

use std::os::unix::process::ExitStatusExt;
use std::ptr;

use super::super::domain::Domain;
use super::super::port::{Port, Span, Verb};
use super::super::queue::Queue;
use super::super::vector::Vector;
use super::rerun::{part, run_strictly};
use super::*;
use crate::memory::{Kind as Place, Memory};

/// What the stand-in says, and how to make it.
const BREACHES: [(&str, fn()); 20] = [
    ("a buffer has no descriptor", || exercise(Kind::EfaDirect, |offer| without(offer, sys::FI_MR_LOCAL))),
    ("is outside its registration", || exercise(Kind::Verbs, |offer| without(offer, sys::FI_MR_VIRT_ADDR))),
    ("is too wide", || exercise(Kind::Cxi, |offer| edit_domain(offer, |domain| domain.mr_key_size = 8))),
    ("bound without FI_MR_ENDPOINT", || {
        exercise(Kind::EfaDirect, |offer| edit_domain(offer, |domain| domain.mr_mode |= sys::FI_MR_ENDPOINT));
    }),
    ("writedata is absent", || exercise(Kind::Cxi, |offer| offer.query.quirks.write_notice = true)),
    ("has lost an endpoint", || exercise(Kind::Verbs, |offer| offer.query.quirks.verbs = false)),
    // SAFETY: the entry is alive, and ours alone.
    ("too many to inject", || exercise(Kind::Cxi, |offer| unsafe { (*offer.info().tx_attr).inject_size = 4096 })),
    ("no event queue", || efa::break_off_a_write(&mut not_known_as_efa())),
    ("will take our messages for repeats", || {
        let mut pair = not_known_as_efa();
        let to = pair.control();
        pair.deliver(Route::Control, to);
        pair.a.fabric.forget(to);
        pair.control();
    }),
    ("is registered as 0", || {
        let start = whole(&accelerator::allocate(Place::Cuda(0), 1, 8, false)).as_ptr();
        let _ = Side::open(Kind::Efa).fabric.register(&Memory::foreign(RegionId(1), start, 8));
    }),
    ("is used again while it is in flight", || raw(Kind::Cxi, |raw| (0..2).for_each(|_| raw.post(Verb::Receive, 8)))),
    ("has reserved bits", || raw(Kind::Cxi, |raw| raw.post(Verb::ReceiveTagged { tag: 1 << 48 }, 8))),
    ("bytes are too many", || raw(Kind::EfaDirect, |raw| raw.post(Verb::Receive, 9000))),
    ("does not cover its buffer", || raw(Kind::Verbs, |raw| raw.post(Verb::Receive, 65))),
    ("which was not asked for", || raw(Kind::EfaDirect, |raw| raw.post(Verb::ReceiveTagged { tag: 1 }, 8))),
    ("lacks access", || raw(Kind::Efa, |raw| raw.post(Verb::Send { to: 0 }, 8))),
    ("a context is overwritten", || {
        raw(Kind::EfaDirect, |raw| {
            raw.post(Verb::Receive, 8);
            raw.context.fill(0);
            raw.port = None;
        });
    }),
    ("before the registrations that are bound to it", || raw(Kind::Cxi, |raw| raw.port = None)),
    ("closed while an operation uses it", || raw(Kind::EfaDirect, |raw| raw.post(Verb::Receive, 8))),
    ("a domain is opened while a kernel runs", || {
        rerun::set_words("release-1.22 kernel-runs");
        Side::open(Kind::Efa);
    }),
];

fn without(offer: &mut Offer, mode: libc::c_int) {
    edit_domain(offer, |domain| domain.mr_mode &= !mode);
}

fn not_known_as_efa() -> Pair {
    Pair::of(Kind::Efa, || {
        let mut offer = Kind::Efa.offer();
        offer.query.quirks.efa = false;
        offer
    })
}

/// A packet, a write, a fence and a sleep.
fn exercise(kind: Kind, mislead: impl Fn(&mut Offer)) {
    let mut pair = Pair::of(kind, || {
        let mut offer = kind.offer();
        mislead(&mut offer);
        offer
    });
    let (control, to) = (pair.control(), pair.inbound());
    pair.send(Route::Control, control, &[0; 1000]);
    let (source, target) = (pair.a.region(1, vec![1; 8]), pair.b.region(1, vec![0; 8]));
    let notice = pair.a.fabric.abilities().write_notice.then_some(1);
    pair.finish(Operation::Write { to, source: whole(&source), pieces: None, target: pair.b.key(&target, 0), notice })
        .unwrap();
    pair.b.replace(Endpoint::Inbound);
    pair.b.fabric.may_sleep();
}

/// An endpoint with no ledger in front of it, and 64 bytes that are registered for receiving.
struct Raw {
    port: Option<Port>,
    span: Span,
    context: [usize; 8],
}

impl Raw {
    fn post(&mut self, verb: Verb, len: usize) {
        let context = ptr::from_mut(&mut self.context).cast();
        // SAFETY: nothing arrives, so the stand-in touches only the context, which outlives the endpoint.
        unsafe { self.port.as_ref().unwrap().post(verb, Span { len, ..self.span }, context) }.unwrap();
    }
}

/// Runs `test`, and then closes the registration before the endpoint.
fn raw(kind: Kind, test: impl FnOnce(&mut Raw)) {
    let (offer, pages) = (kind.offer(), super::super::buffers::Pages::new(64).unwrap());
    let mut domain = Domain::open(&offer).unwrap();
    let (queue, vector) = (Queue::open(&domain, offer.query.quirks).unwrap(), Vector::open(&domain).unwrap());
    let port = Port::open(&domain, &vector, &queue, Default::default()).unwrap();
    // SAFETY: no remote access is granted.
    let registration = unsafe { domain.register(pages.extent(), sys::FI_RECV, Some(&port)) }.unwrap();
    let span = Span { start: pages.at(0), len: 64, descriptor: registration.descriptor() };
    let mut raw = Raw { port: Some(port), span, context: [0; 8] };
    test(&mut raw);
    drop(registration);
}

fn leave_no_core() {
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable).unwrap();
}

#[test]
fn each_broken_rule_aborts_the_process_and_is_named() {
    if let Some(part) = part() {
        leave_no_core();
        return BREACHES.iter().find(|(words, _)| *words == part).unwrap().1();
    }
    for (words, _) in BREACHES {
        let run = run_strictly(words, "");
        let errors = String::from_utf8_lossy(&run.stderr);
        assert!(
            run.status.signal() == Some(libc::SIGABRT) && errors.contains(words),
            "{words}: {}: {errors}",
            run.status
        );
    }
}

#[test]
fn the_same_steps_pass_when_no_rule_is_broken() {
    strictly("", || {
        for kind in HARDWARE {
            exercise(kind, |_| ());
            raw(kind, |_| ());
        }
    });
}

#[test]
fn dropping_a_fabric_that_cannot_be_fenced_aborts_the_process() {
    if part().is_none() {
        let run = run_strictly("all", "close-fails");
        assert_eq!(run.status.signal(), Some(libc::SIGABRT));
        return assert!(String::from_utf8_lossy(&run.stderr).contains("late data could corrupt memory"));
    }
    leave_no_core();
    drop(Side::open(Kind::Cxi));
}

#[test]
fn the_cpu_faults_on_accelerator_memory() {
    if part().is_none() {
        return assert_eq!(run_strictly("all", "").status.signal(), Some(libc::SIGSEGV));
    }
    leave_no_core();
    // SAFETY: the address is mapped, and the fault ends a process that has no other purpose.
    unsafe { whole(&accelerator::allocate(Place::Cuda(0), 1, 8, false)).as_ptr().read_volatile() };
}
