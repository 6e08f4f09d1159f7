//! The side whose memory is granted. Nothing is reachable without a grant.

mod grant;

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use slab::Slab;
use slog::warn;

use self::grant::Grant;
use super::mover::{Move, Mover, Way};
use super::{BATCHES_MAX, GRACE, say};
use crate::actors::context::Context;
use crate::actors::message::{
    Backing, Callee, DeviceMsg, Granted, Msg, Notice, PeerName, Service, Side, StreamMsg, WindowTerms,
};
use crate::actors::survey::{Survey, Via};
use crate::actors::time::Time;
use crate::actors::waitlist::Waitlist;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Hold, Lease, Slice};
use crate::request::Promise;
use crate::telemetry::report::{Description, Kind, Wait};
use crate::wire::{AccessNote, Denial, GrantId, NOTICE_MAX, PeerId, Piece, RETURN_LISTENER, StreamId};

/// A stream that an initiator has opened to us.
struct Visitor {
    peer: PeerId,
    name: PeerName,
    /// Tells it from later visitors with the same stream id.
    serial: u64,
    errands: Vec<usize>,
    /// The stream back, for reads, and whether it has been asked for.
    back: Option<StreamId>,
    has_dialled: bool,
    /// The start of a notice that is too long for one note.
    notice: Vec<u8>,
}

/// A batch that has been admitted.
struct Errand {
    /// `None` once that has gone.
    visitor: Option<StreamId>,
    batch: u64,
    grant: GrantId,
    /// Until the mover has them. Those of a read wait for the initiator's `Go`.
    pieces: Option<Vec<Piece>>,
    bytes: u64,
    since: Time,
    _hold: Option<Hold>,
}

#[derive(Default)]
pub(super) struct Target {
    grants: FxHashMap<GrantId, Grant>,
    visitors: FxHashMap<StreamId, Visitor>,
    /// From a stream back to its visitor.
    backs: FxHashMap<StreamId, StreamId>,
    errands: Slab<Errand>,
    /// When to send away the visitors that a revoked grant still has, soonest first.
    evictions: VecDeque<(Time, GrantId)>,
    serial: u64,
}

impl Target {
    pub(super) fn grant(&mut self, id: GrantId, granted: Granted, done: Promise<()>) {
        self.grants.insert(id, Grant::new(granted));
        done.keep(());
    }

    pub(super) fn with_notices(&mut self, id: GrantId, work: impl FnOnce(&mut Waitlist<Notice>)) {
        if let Some(grant) = self.grants.get_mut(&id) {
            work(&mut grant.notices);
        }
    }

    pub(super) fn revoke(&mut self, id: GrantId, done: Promise<()>, cx: &mut Context) {
        let Some(grant) = self.grants.get_mut(&id) else { return done.keep(()) };
        grant.revoked.get_or_insert(done);
        self.evictions.extend((grant.errands > 0).then(|| (cx.wake_at(cx.now + GRACE), id)));
        self.retire_if_idle(id);
    }

    pub(super) fn evict(&mut self, lease: &Arc<Lease>, mover: &mut Mover, cx: &mut Context) {
        let grants = self.grants.iter().filter(|(_, grant)| grant.granted.region.is_of(lease));
        for id in Vec::from_iter(grants.map(|(&id, _)| id)) {
            self.revoke(id, Promise::unheeded(), cx);
            self.dismiss_users(id, mover, cx);
        }
    }

    pub(super) fn deadline(&self) -> Time {
        self.evictions.front().map_or(Time::NEVER, |&(at, _)| at)
    }

    pub(super) fn on_time(&mut self, mover: &mut Mover, cx: &mut Context) {
        while let Some(&(_, id)) = self.evictions.front().filter(|&&(at, _)| at <= cx.now) {
            self.evictions.pop_front();
            self.dismiss_users(id, mover, cx);
        }
    }

    fn dismiss_users(&mut self, id: GrantId, mover: &mut Mover, cx: &mut Context) {
        let users = Vec::from_iter(self.errands.iter().filter_map(|(_, it)| it.visitor.filter(|_| it.grant == id)));
        users.into_iter().for_each(|stream| self.dismiss(stream, mover, cx));
    }

    fn retire_if_idle(&mut self, id: GrantId) {
        let Some(done) = self.grants.get_mut(&id).and_then(|grant| grant.revoked.take_if(|_| grant.errands == 0))
        else {
            return;
        };
        if let Some(grant) = self.grants.remove(&id) {
            grant.notices.close(&Error::new(ErrorKind::Cancelled, "the grant has been revoked"));
        }
        done.keep(());
    }

    pub(super) fn welcome(&mut self, stream: StreamId, peer: PeerId, name: PeerName) {
        self.serial += 1;
        let (errands, back, has_dialled, notice) = Default::default();
        self.visitors.insert(stream, Visitor { peer, name, serial: self.serial, errands, back, has_dialled, notice });
    }

    /// `rest` is what follows the note. Returns `None` if the note is out of place.
    pub(super) fn take_note(
        &mut self,
        stream: StreamId,
        note: AccessNote,
        rest: &[u8],
        mover: &mut Mover,
        cx: &mut Context,
    ) -> Option<()> {
        if let AccessNote::Go { batch, packed } = note {
            let visitor = self.visitors.get(self.backs.get(&stream)?)?;
            let errand = visitor.errands.iter().copied().find(|&errand| self.errands[errand].batch == batch)?;
            return self.start_move(errand, visitor.peer, stream, Way::Out { packed }, mover, cx);
        }
        let visitor = self.visitors.get_mut(&stream)?;
        let (batch, outcome) = match note {
            AccessNote::Part {} | AccessNote::Notify { .. } if visitor.notice.len() + rest.len() > NOTICE_MAX => {
                return None;
            }
            AccessNote::Part {} => {
                visitor.notice.extend_from_slice(rest);
                return Some(());
            }
            AccessNote::Notify { batch, grant } => {
                let bytes = [&std::mem::take(&mut visitor.notice), rest].concat().into();
                let notice = Notice { sender: visitor.name.clone(), bytes };
                (batch, self.open_grant(grant).and_then(|grant| grant.take_notice(notice)))
            }
            AccessNote::Inline { batch, grant, offset } => {
                let mut piece = [Piece { from: 0, to: offset as usize, len: rest.len() }];
                match self.open_grant(grant) {
                    // The CPU must keep off an accelerator's memory, so there the bytes are asked for again.
                    Ok(open) if open.granted.region.is_on_accelerator() && !rest.is_empty() => {
                        return self.admit(stream, batch, grant, true, piece.into(), mover, cx);
                    }
                    open => (
                        batch,
                        open.and_then(|open| {
                            let _hold = open.admit(true, &mut piece)?;
                            open.granted.region.part(piece[0].to, rest.len()).map(|part| part.fill_from(rest));
                            Ok(())
                        }),
                    ),
                }
            }
            AccessNote::Write { batch, grant } | AccessNote::Read { batch, grant } => {
                let writes = matches!(note, AccessNote::Write { .. });
                return self.admit(stream, batch, grant, writes, Piece::decode_all(rest)?, mover, cx);
            }
            _ => return None,
        };
        answer(stream, batch, outcome, cx);
        Some(())
    }

    /// The memory of a grant that takes puts.
    pub(super) fn window(&self, id: GrantId) -> Result<(&Slice, &WindowTerms), Denial> {
        let granted = &self.grants.get(&id).filter(|grant| grant.revoked.is_none()).ok_or(Denial::UNKNOWN)?.granted;
        Ok((&granted.region, granted.window.as_ref().ok_or(Denial::RIGHTS)?))
    }

    fn open_grant(&mut self, id: GrantId) -> Result<&mut Grant, Denial> {
        self.grants.get_mut(&id).filter(|grant| grant.revoked.is_none()).ok_or(Denial::UNKNOWN)
    }

    #[expect(clippy::too_many_arguments, reason = "these are the fields of one note")]
    fn admit(
        &mut self,
        stream: StreamId,
        batch: u64,
        id: GrantId,
        writes: bool,
        mut pieces: Vec<Piece>,
        mover: &mut Mover,
        cx: &mut Context,
    ) -> Option<()> {
        (self.visitors.get(&stream)?.errands.len() < BATCHES_MAX).then_some(())?;
        let hold = match self.open_grant(id).and_then(|grant| grant.admit(writes, &mut pieces)) {
            Ok(hold) => hold,
            Err(reason) => {
                answer(stream, batch, Err(reason), cx);
                return Some(());
            }
        };
        self.grants.entry(id).and_modify(|grant| grant.errands += 1);
        let (bytes, pieces) = (pieces.iter().map(|piece| piece.len as u64).sum(), Some(pieces));
        let errand = Errand { visitor: Some(stream), batch, grant: id, pieces, bytes, since: cx.now, _hold: hold };
        let (errand, visitor) = (self.errands.insert(errand), self.visitors.get_mut(&stream)?);
        visitor.errands.push(errand);
        if visitor.errands.len() == 1 {
            cx.send(Msg::Stream(stream, StreamMsg::Want(true)));
        }
        let Visitor { peer, serial, back, .. } = *visitor;
        if writes {
            return self.start_move(errand, peer, stream, Way::In, mover, cx);
        } else if let Some(back) = back {
            say(back, AccessNote::Coming { batch }, cx);
        } else if !std::mem::replace(&mut visitor.has_dialled, true) {
            let (token, to) = (serial << 16 | u64::from(stream.0), Callee::Known(peer, RETURN_LISTENER));
            cx.tell_device(DeviceMsg::Dial { service: Service::Target, token, to });
        }
        Some(())
    }

    /// Takes the outcome of dialling a stream back.
    pub(super) fn dialled(&mut self, token: u64, back: Option<StreamId>, cx: &mut Context) {
        let stream = StreamId(token as u16);
        match (self.visitors.get_mut(&stream).filter(|it| it.serial == token >> 16), back) {
            (Some(visitor), Some(back)) => {
                visitor.back = Some(back);
                self.backs.insert(back, stream);
                let reads =
                    visitor.errands.iter().map(|&errand| &self.errands[errand]).filter(|it| it.pieces.is_some());
                reads.for_each(|errand| say(back, AccessNote::Coming { batch: errand.batch }, cx));
            }
            (Some(visitor), None) => {
                visitor.has_dialled = false;
                let reads = visitor.errands.iter().copied().filter(|&errand| self.errands[errand].pieces.is_some());
                Vec::from_iter(reads).into_iter().for_each(|errand| self.moved(errand, Err(Error::cancelled()), cx));
            }
            (None, back) => back.into_iter().for_each(|back| cx.tell_device(DeviceMsg::Release(back))),
        }
    }

    fn start_move(
        &mut self,
        id: usize,
        peer: PeerId,
        stream: StreamId,
        way: Way,
        mover: &mut Mover,
        cx: &mut Context,
    ) -> Option<()> {
        let errand = &mut self.errands[id];
        let (pieces, buffer) = (errand.pieces.take()?, self.grants[&errand.grant].granted.region.clone());
        let (side, batch, backing) = (Side::Target(id), errand.batch, Backing::Registered);
        mover.start(Move { side, way, peer, stream, batch, buffer, backing, pieces }, cx);
        Some(())
    }

    /// The initiator hears of it only now, so it never finds pages of its own finished request still held here.
    pub(super) fn moved(&mut self, id: usize, result: Result<()>, cx: &mut Context) {
        let Errand { visitor, batch, grant, .. } = self.errands.remove(id);
        if let Some((stream, visitor)) = visitor.and_then(|stream| Some((stream, self.visitors.get_mut(&stream)?))) {
            visitor.errands.retain(|&other| other != id);
            if visitor.errands.is_empty() {
                cx.send(Msg::Stream(stream, StreamMsg::Want(false)));
            }
            if let Some(error) = result.as_ref().err().filter(|error| error.kind() == ErrorKind::Fabric) {
                warn!(cx.log, "a one-sided request of peer {} has failed here: {error}", visitor.name);
            }
            answer(stream, batch, result.map_err(|_| Denial::BROKEN), cx);
        }
        self.grants.entry(grant).and_modify(|grant| grant.errands -= 1);
        self.retire_if_idle(grant);
    }

    /// A visitor and its stream back go together.
    pub(super) fn ended(&mut self, stream: StreamId, mover: &mut Mover, cx: &mut Context) {
        self.dismiss(self.backs.get(&stream).copied().unwrap_or(stream), mover, cx);
    }

    fn dismiss(&mut self, stream: StreamId, mover: &mut Mover, cx: &mut Context) {
        let Some(visitor) = self.visitors.remove(&stream) else { return };
        for stream in [stream].into_iter().chain(visitor.back) {
            self.backs.remove(&stream);
            mover.abandon(stream, cx);
            cx.tell_device(DeviceMsg::Release(stream));
        }
        for id in visitor.errands {
            self.errands[id].visitor = None;
            if self.errands[id].pieces.is_some() {
                self.moved(id, Err(Error::cancelled()), cx);
            }
        }
    }

    pub(super) fn survey(&self, survey: &mut Survey) {
        for (_, errand) in &self.errands {
            let what = Description::new(Kind::Page, Some(errand.bytes));
            let (wait, via) = errand.visitor.map_or((Wait::Fence, Via::Nobody), |it| (Wait::Data, Via::Stream(it)));
            survey.add(what, wait, errand.since, via);
        }
    }
}

fn answer(stream: StreamId, batch: u64, outcome: Result<(), Denial>, cx: &mut Context) {
    say(
        stream,
        outcome.map_or_else(|reason| AccessNote::Denied { batch, reason }, |()| AccessNote::Landed { batch }),
        cx,
    );
}
