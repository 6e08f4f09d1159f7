//! The side whose memory is granted. Nothing is reachable without a grant.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::{OF_TARGET, PAGES_MAX, job, send_note};
use crate::actors::buffer::Pool;
use crate::actors::context::Context;
use crate::actors::message::{Callee, DeviceMsg, Msg, ReceiverMsg, Rights, SenderMsg, Service};
use crate::actors::waitlist::Waitlist;
use crate::error::{Error, ErrorKind};
use crate::memory::{Lease, Slice};
use crate::request::{Promise, Slot};
use crate::wire::{ACCESS_LISTENER, AccessNote, Denial, GrantId, PeerId, StreamId};

/// The most notices that a grant holds for its owner.
const NOTICES_MAX: usize = 1 << 16;

/// Far more than an initiator asks for at once, since a read's errand outlasts its page there.
const ERRANDS_MAX: usize = 64 * PAGES_MAX;

struct Grant {
    region: Slice,
    rights: Rights,
    /// The address of its first byte, if pages are named by address and not by offset.
    address: Option<u64>,
    /// Pages of it that are being moved.
    errands: usize,
    revoked: Option<Promise<()>>,
    notices: Waitlist<u64>,
}

/// A stream that an initiator has opened to us.
struct Visitor {
    peer: PeerId,
    /// Tells it from later visitors with the same stream id.
    serial: u64,
    /// The one grant that it comes for. A visitor that names pages by address comes for many, and outlasts each.
    grant: Option<GrantId>,
    errands: usize,
    /// The stream back, for reads.
    back: Option<StreamId>,
    /// Reads that wait for that to open.
    reads: VecDeque<(usize, Slice)>,
}

/// A page that is being moved.
struct Errand {
    stream: StreamId,
    visitor: u64,
    grant: GrantId,
    page: u64,
    writes: bool,
}

#[derive(Default)]
pub(super) struct Target {
    grants: FxHashMap<GrantId, Grant>,
    visitors: FxHashMap<StreamId, Visitor>,
    /// From a stream back to its visitor.
    backs: FxHashMap<StreamId, StreamId>,
    errands: Slab<Errand>,
    serial: u64,
    pool: Pool,
}

impl Target {
    pub(super) fn grant(
        &mut self,
        id: GrantId,
        region: Slice,
        rights: Rights,
        address: Option<u64>,
        done: Promise<()>,
    ) {
        if rights != Rights::Read {
            region.open_to_peers();
        }
        self.grants
            .insert(id, Grant { region, rights, address, errands: 0, revoked: None, notices: Waitlist::default() });
        done.keep(());
    }

    pub(super) fn revoke(&mut self, id: GrantId, done: Promise<()>, cx: &mut Context) {
        self.grants.get_mut(&id).into_iter().zip([done]).for_each(|(grant, done)| grant.revoked = Some(done));
        self.retire_if_idle(id, cx);
    }

    pub(super) fn evict(&mut self, lease: &Arc<Lease>, cx: &mut Context) {
        let grants = self.grants.iter().filter(|(_, grant)| grant.region.is_of(lease));
        for id in Vec::from_iter(grants.map(|(&id, _)| id)) {
            self.revoke(id, Promise::unheeded(), cx);
            let is_current =
                |errand: &Errand| self.visitors.get(&errand.stream).is_some_and(|it| it.serial == errand.visitor);
            let errands = self.errands.iter().filter(|(_, errand)| errand.grant == id && is_current(errand));
            Vec::from_iter(errands.map(|(_, errand)| errand.stream))
                .into_iter()
                .for_each(|stream| self.dismiss(stream, cx));
        }
    }

    /// Its visitors go too, or those of an initiator that crashed would stay for good.
    fn retire_if_idle(&mut self, id: GrantId, cx: &mut Context) {
        let Some(done) = self.grants.get_mut(&id).and_then(|grant| grant.revoked.take_if(|_| grant.errands == 0))
        else {
            return;
        };
        if let Some(grant) = self.grants.remove(&id) {
            grant.notices.close(&Error::new(ErrorKind::Cancelled, "the grant has been revoked"));
        }
        done.keep(());
        let visitors: Vec<_> =
            self.visitors.iter().filter(|(_, it)| it.grant == Some(id)).map(|(&stream, _)| stream).collect();
        visitors.into_iter().for_each(|stream| self.dismiss(stream, cx));
    }

    pub(super) fn take_notice(&mut self, id: GrantId, promise: Promise<u64>) {
        if let Some(grant) = self.grants.get_mut(&id) {
            grant.notices.ask(promise);
        }
    }

    pub(super) fn return_notice(&mut self, id: GrantId, slot: &Slot<u64>) {
        if let Some(grant) = self.grants.get_mut(&id) {
            grant.notices.take_back(slot);
        }
    }

    pub(super) fn welcome(&mut self, stream: StreamId, peer: PeerId) {
        self.serial += 1;
        let (grant, errands, back, reads) = Default::default();
        self.visitors.insert(stream, Visitor { peer, serial: self.serial, grant, errands, back, reads });
    }

    pub(super) fn is_visitor(&self, stream: StreamId) -> bool {
        self.visitors.contains_key(&stream)
    }

    /// `bytes` is what follows the note. Returns `None` if the note is out of place.
    pub(super) fn serve(&mut self, stream: StreamId, note: AccessNote, bytes: &[u8], cx: &mut Context) -> Option<()> {
        use AccessNote::{Inline, Notify, Read, Write};
        let (page, id, offset, len, needs) = match note {
            Write { page, grant, offset, len } => (page, grant, offset, len, Rights::Write),
            Inline { page, grant, offset } => (page, grant, offset, bytes.len() as u64, Rights::Write),
            Notify { page, grant, .. } => (page, grant, 0, 0, Rights::Write),
            Read { page, grant, offset, len } => (page, grant, offset, len, Rights::Read),
            _ => return None,
        };
        let visitor = self.visitors.get_mut(&stream)?;
        let admitted = match self.grants.get_mut(&id).filter(|grant| grant.revoked.is_none()) {
            None => Err(Denial::UNKNOWN),
            Some(grant) if grant.rights != needs && grant.rights != Rights::ReadWrite => Err(Denial::RIGHTS),
            Some(grant) if matches!(note, Notify { .. }) && grant.notices.len() == NOTICES_MAX => {
                Err(Denial::NOTICES_FULL)
            }
            Some(_) if visitor.errands == ERRANDS_MAX => Err(Denial::BROKEN),
            Some(grant) => {
                let offset = offset.checked_sub(grant.address.unwrap_or(0));
                let part = offset.and_then(|offset| grant.region.part(offset as usize, len as usize));
                part.map(|part| (grant, part)).ok_or(Denial::RANGE)
            }
        };
        let answer = match (admitted, note) {
            (Err(reason), _) => AccessNote::Denied { page, reason },
            (Ok((grant, part)), note) => {
                visitor.grant = Some(id).filter(|_| grant.address.is_none());
                match note {
                    // The CPU must keep off an accelerator's memory, so there the bytes are asked for again, as a job.
                    Inline { .. } if !part.is_on_accelerator() => _ = part.fill_from(bytes),
                    Notify { value, .. } => grant.notices.offer(value),
                    _ => {
                        grant.errands += 1;
                        visitor.errands += 1;
                        let writes = needs == Rights::Write;
                        let errand =
                            self.errands.insert(Errand { stream, visitor: visitor.serial, grant: id, page, writes });
                        self.run(errand, part, cx);
                        return Some(());
                    }
                }
                AccessNote::Landed { page }
            }
        };
        self.say(stream, answer, cx);
        Some(())
    }

    fn run(&mut self, errand: usize, part: Slice, cx: &mut Context) {
        let Errand { stream, page, writes, .. } = self.errands[errand];
        let Some(visitor) = self.visitors.get_mut(&stream) else { return };
        let job = |part| job(part, page, OF_TARGET | errand as u64);
        if writes {
            cx.send(Msg::Receiver(stream, ReceiverMsg::Receive(job(part))));
            self.say(stream, AccessNote::Go { page }, cx);
        } else if let Some(back) = visitor.back {
            self.say(back, AccessNote::Coming { page }, cx);
            cx.send(Msg::Sender(back, SenderMsg::Send(job(part))));
        } else {
            if visitor.reads.is_empty() {
                let token = OF_TARGET | visitor.serial << 16 | u64::from(stream.0);
                let to = Callee::Known(visitor.peer, ACCESS_LISTENER);
                cx.tell_device(DeviceMsg::Dial { service: Service::Access, token, to });
            }
            visitor.reads.push_back((errand, part));
        }
    }

    /// Takes the outcome of dialling a stream back.
    pub(super) fn dialled(&mut self, token: u64, back: Option<StreamId>, cx: &mut Context) {
        let stream = StreamId(token as u16);
        let visitor = self.visitors.get_mut(&stream).filter(|it| it.serial == (token & !OF_TARGET) >> 16);
        let Some(visitor) = visitor else {
            return back.into_iter().for_each(|back| cx.tell_device(DeviceMsg::Release(back)));
        };
        visitor.back = back;
        self.backs.extend(back.map(|back| (back, stream)));
        for (errand, part) in std::mem::take(&mut visitor.reads) {
            if back.is_some() {
                self.run(errand, part, cx);
            } else {
                drop(part);
                self.job_done(errand as u64, false, cx);
            }
        }
    }

    pub(super) fn job_done(&mut self, token: u64, succeeded: bool, cx: &mut Context) {
        let Errand { stream, visitor, grant, page, writes } = self.errands.remove((token & !OF_TARGET) as usize);
        if let Some(visitor) = self.visitors.get_mut(&stream).filter(|it| it.serial == visitor) {
            visitor.errands -= 1;
            if !succeeded {
                self.say(stream, AccessNote::Denied { page, reason: Denial::BROKEN }, cx);
            } else if writes {
                self.say(stream, AccessNote::Landed { page }, cx);
            }
        }
        self.grants.entry(grant).and_modify(|grant| grant.errands -= 1);
        self.retire_if_idle(grant, cx);
    }

    /// A visitor and its stream back go together.
    pub(super) fn ended(&mut self, stream: StreamId, cx: &mut Context) {
        self.dismiss(self.backs.get(&stream).copied().unwrap_or(stream), cx);
    }

    fn dismiss(&mut self, stream: StreamId, cx: &mut Context) {
        let Some(visitor) = self.visitors.remove(&stream) else { return };
        if let Some(back) = visitor.back {
            self.backs.remove(&back);
            cx.tell_device(DeviceMsg::Release(back));
        }
        cx.tell_device(DeviceMsg::Release(stream));
        for (errand, part) in visitor.reads {
            drop(part);
            self.job_done(errand as u64, false, cx);
        }
    }

    fn say(&mut self, stream: StreamId, note: AccessNote, cx: &mut Context) {
        send_note(&mut self.pool, stream, note, &Slice::default(), cx);
    }
}
