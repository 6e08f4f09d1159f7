//! One-sided transfers, as a service on streams.
//!
//! The target's application takes no part, but its actors do: they check each page against the
//! grant, and then post the stream job that moves it. That costs a round trip, which pages overlap.
//! In return a bad token is always an error (providers report a wrong key as success), a revoked
//! grant needs no fence, failover is the streams', and no RMA read is needed.

mod initiator;
mod target;

use self::initiator::Initiator;
use self::target::Target;
use crate::actors::buffer::Pool;
use crate::actors::context::Context;
use crate::actors::message::{AccessMsg, Backing, Callee, DeviceMsg, Job, Reply, Rights, Service, StreamEvent};
use crate::actors::survey::Survey;
use crate::memory::Slice;
use crate::wire::{ACCESS_LISTENER, AccessNote, Invitation, StreamId, Tag};

/// The most pages that one link has in flight. Each takes at most one slot of a stream.
const PAGES_MAX: usize = 128;

/// Set in the tokens of the target's dials and jobs, to tell them from the initiator's.
const OF_TARGET: u64 = 1 << 63;

#[derive(Default)]
pub(in crate::actors) struct Access {
    initiator: Initiator,
    target: Target,
}

impl Access {
    pub(in crate::actors) fn handle(&mut self, msg: AccessMsg, cx: &mut Context) {
        match msg {
            AccessMsg::Start { link, to, transaction } => {
                let callee =
                    || Callee::Invited(Box::new(Invitation { listener: ACCESS_LISTENER, ..to.device.clone() }));
                self.initiator.start(link, callee, to.grant(), transaction, cx);
            }
            AccessMsg::StartBeside { link, stream, grant, transaction } => {
                self.initiator.start(link, || Callee::Beside(stream, ACCESS_LISTENER), grant, transaction, cx);
            }
            AccessMsg::Cancel { link, request } => self.initiator.cancel(link, request, cx),
            AccessMsg::Unlink(link) => self.initiator.unlink(link, cx),
            AccessMsg::Grant(id, region, rights, done) => self.target.grant(id, region, rights, None, done),
            AccessMsg::Expose(id, region, done) => {
                let address = region.as_ptr().addr() as u64;
                self.target.grant(id, region, Rights::ReadWrite, Some(address), done);
            }
            AccessMsg::Revoke(id, done) => self.target.revoke(id, done, cx),
            AccessMsg::TakeNotice(id, promise) => self.target.take_notice(id, promise),
            AccessMsg::ReturnNotice(id, slot) => self.target.return_notice(id, &slot),
            AccessMsg::Evict(lease) => {
                self.initiator.evict(&lease, cx);
                self.target.evict(&lease, cx);
            }
        }
    }

    pub(in crate::actors) fn survey(&self, survey: &mut Survey) {
        self.initiator.survey(survey);
    }

    pub(in crate::actors) fn hear(&mut self, event: StreamEvent, cx: &mut Context) {
        match event {
            StreamEvent::Opened { token: None, stream, remote, .. } => self.target.welcome(stream, remote.peer),
            StreamEvent::Opened { token: Some(token @ OF_TARGET..), stream, .. } => {
                self.target.dialled(token, Some(stream), cx)
            }
            StreamEvent::Opened { token: Some(link), stream, process, note_max, .. } => {
                self.initiator.opened(link, stream, process, note_max, cx)
            }
            StreamEvent::Refused { token: token @ OF_TARGET.., .. } => self.target.dialled(token, None, cx),
            StreamEvent::Refused { token: link, error } => self.initiator.break_link(link, &error, cx),
            StreamEvent::Done { token: token @ OF_TARGET.., result } => self.target.job_done(token, result.is_ok(), cx),
            StreamEvent::Done { token: page, result } => self.initiator.job_done(page, result, cx),
            StreamEvent::Ended { stream, error } => {
                self.initiator.ended(stream, &error, cx);
                self.target.ended(stream, cx);
            }
        }
    }

    pub(in crate::actors) fn take_note(&mut self, stream: StreamId, bytes: &[u8], cx: &mut Context) {
        let mut rest = bytes;
        let taken =
            rest.split_off_first().and_then(|&code| AccessNote::decode(code, &mut rest)).and_then(|note| match note {
                AccessNote::Coming { page } => {
                    // Otherwise the bytes would wait for a receive for good.
                    if self.target.is_visitor(stream) && !self.initiator.expect(page, stream, cx) {
                        self.target.ended(stream, cx);
                    }
                    Some(())
                }
                AccessNote::Go { .. } | AccessNote::Landed { .. } | AccessNote::Denied { .. } => {
                    self.initiator.take_answer(stream, note, cx)
                }
                _ => self.target.serve(stream, note, rest, cx),
            });
        if taken.is_none() {
            cx.tell_device(DeviceMsg::Stray);
        }
    }
}

fn send_note(pool: &mut Pool, stream: StreamId, note: AccessNote, bytes: &Slice, cx: &mut Context) {
    let buffer = pool.filled(|buffer| {
        note.encode(buffer);
        bytes.append_to(buffer);
    });
    cx.tell_device(DeviceMsg::Note(stream, buffer));
}

fn job(buffer: Slice, page: u64, token: u64) -> Job {
    Job { buffer, tag: Tag(page as u32), backing: Backing::Registered, reply: Reply::Service(Service::Access, token) }
}
