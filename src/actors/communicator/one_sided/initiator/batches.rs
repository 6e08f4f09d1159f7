//! Cuts requests into batches, which take turns within a window, and follows each to its end.

use super::super::mover::{Move, Mover, Way};
use super::super::{BATCHES_MAX, send_note};
use super::Initiator;
use crate::actors::context::Context;
use crate::actors::message::{Backing, LinkId, Side, Verb};
use crate::error::Result;
use crate::memory::Slice;
use crate::request::RequestId;
use crate::wire::{AccessNote, BATCH_BYTES_MAX, Piece, StreamId};

/// The most pieces in a batch. A message has few stripes in flight, so small pieces need several batches.
const PIECES_MAX: usize = 128;
/// The bytes in flight to one peer, for each rail. A new request waits for no more than these.
const WINDOW: usize = 4 << 20;

/// Some pages, or a notice, that the target has been asked to take.
pub(super) struct Batch {
    request: RequestId,
    /// Its memory and its pieces, until the mover has them.
    cargo: Option<(Slice, Vec<Piece>)>,
    /// What it takes of the window.
    load: usize,
    is_moving: bool,
    /// The target has nothing more to say of it.
    pub(super) is_answered: bool,
}

/// Takes pieces from the end of `rest`, at most `count`.
fn next_pieces(rest: &mut Vec<Piece>, count: usize) -> Vec<Piece> {
    let (mut pieces, mut room) = (Vec::new(), BATCH_BYTES_MAX);
    while let Some(Piece { from, to, len }) = (room > 0 && pieces.len() < count).then(|| rest.pop()).flatten() {
        let taken = len.min(room);
        pieces.push(Piece { from, to, len: taken });
        rest.extend((taken < len).then(|| Piece { from: from + taken, to: to + taken, len: len - taken }));
        room -= taken;
    }
    pieces
}

impl Initiator {
    pub(super) fn start_batches(&mut self, id: LinkId, cx: &mut Context) {
        let window = WINDOW * cx.own.rails.len();
        while let Some(key) = self.links.get_mut(&id).and_then(|link| link.notifying.pop_front()) {
            self.send_notice(key, cx);
        }
        while let Some(link) = self.links.get_mut(&id).filter(|link| link.load < window)
            && let Some(key) = link.moving.next()
        {
            let request = self.requests.get_mut(&key).expect("a request that ends leaves its link's queues");
            let (None, Some(stream), Some(run)) = (&request.error, request.channel, request.work.runs.last_mut())
            else {
                continue;
            };
            self.serial += 1;
            let (batch, grant, room) = (self.serial, run.grant, self.channels[&stream].room);
            let pieces = next_pieces(&mut run.pieces, PIECES_MAX.min(room / Piece::LEN));
            let list = |out: &mut Vec<u8>| Piece::encode_all(&pieces, out);
            let is_inline = |len| len <= room.min(cx.note_limit()) && !run.buffer.is_on_accelerator();
            match (request.work.verb, &pieces[..]) {
                (Verb::Read, _) => send_note(stream, AccessNote::Read { batch, grant }, list, cx),
                (verb, &[Piece { from, to, len }]) if verb == Verb::Inline || is_inline(len) => {
                    let bytes = run.buffer.part(from, len).expect("pages are checked");
                    let note = AccessNote::Inline { batch, grant, offset: to as u64 };
                    send_note(stream, note, |out| bytes.append_to(out), cx);
                }
                _ => send_note(stream, AccessNote::Write { batch, grant }, list, cx),
            }
            let load = pieces.iter().map(|piece| piece.len).sum::<usize>().max(window / BATCHES_MAX);
            let cargo = Some((run.buffer.clone(), pieces));
            self.batches.insert(batch, Batch { request: key, cargo, load, is_moving: false, is_answered: false });
            request.batches.push(batch);
            link.load += load;
            request.work.runs.pop_if(|run| run.pieces.is_empty());
            link.moving.begun.extend((!request.work.runs.is_empty()).then_some(key));
        }
    }

    fn send_notice(&mut self, key: RequestId, cx: &mut Context) {
        let request = self.requests.get_mut(&key).expect("a request that ends leaves its link's queues");
        let Some((stream, (grant, bytes))) = request.channel.zip(request.work.notice.take()) else { return };
        self.serial += 1;
        let (batch, mut parts) = (self.serial, bytes.chunks(self.channels[&stream].room));
        let last = parts.next_back().unwrap_or_default();
        parts.for_each(|part| send_note(stream, AccessNote::Part {}, |out| out.extend_from_slice(part), cx));
        send_note(stream, AccessNote::Notify { batch, grant }, |out| out.extend_from_slice(last), cx);
        self.batches.insert(batch, Batch { request: key, cargo: None, load: 0, is_moving: false, is_answered: false });
        request.batches.push(batch);
    }

    /// Returns `None` if the note is out of place.
    pub(in super::super) fn take_note(
        &mut self,
        stream: StreamId,
        note: AccessNote,
        mover: &mut Mover,
        cx: &mut Context,
    ) -> Option<()> {
        let (batch, denial) = match note {
            AccessNote::Go { batch, packed } => return self.start_move(stream, batch, Way::Out { packed }, mover, cx),
            AccessNote::Coming { batch } => return self.take_coming(stream, batch, mover, cx),
            AccessNote::Landed { batch } => (batch, None),
            AccessNote::Denied { batch, reason } => (batch, Some(reason)),
            _ => return None,
        };
        let (key, channel) = (self.batches.get(&batch)?.request, self.channels.get(&stream)?);
        (channel.request == Some(key)).then_some(())?;
        if let Some(reason) = denial {
            self.wind_down(key, Some(channel.denied(reason)), cx);
        }
        self.update_batch(batch, |it| it.is_answered = true);
        self.review(key, mover, cx);
        Some(())
    }

    fn take_coming(&mut self, back: StreamId, batch: u64, mover: &mut Mover, cx: &mut Context) -> Option<()> {
        let (peer, known) = *self.backs.get(&back)?;
        if known.is_none() {
            let stream = self.batches.get(&batch).and_then(|batch| self.requests[&batch.request].channel);
            let channel = stream.and_then(|stream| self.channels.get_mut(&stream));
            let Some(channel) = channel.filter(|it| it.peer == peer && it.back.is_none()) else {
                // Its channel has been cut meanwhile.
                self.drop_back(back, cx);
                return Some(());
            };
            channel.back = Some(back);
            self.backs.insert(back, (peer, stream));
        }
        self.start_move(back, batch, Way::In, mover, cx)
    }

    fn start_move(&mut self, stream: StreamId, id: u64, way: Way, mover: &mut Mover, cx: &mut Context) -> Option<()> {
        let batch = self.batches.get_mut(&id)?;
        let request = &self.requests[&batch.request];
        let (channel, verb) = (&self.channels[&request.channel?], request.work.verb);
        let expected = if verb == Verb::Read { channel.back } else { request.channel };
        let (buffer, pieces) =
            batch.cargo.take_if(|_| expected == Some(stream) && (verb == Verb::Read) == (way == Way::In))?;
        batch.is_moving = true;
        let backing = match verb {
            Verb::Write => Backing::Registered,
            Verb::Inline => Backing::Loose,
            Verb::Read => request.work.landing,
        };
        let (side, peer) = (Side::Initiator(id), channel.peer);
        mover.start(Move { side, way, peer, stream, batch: id, buffer, backing, pieces }, cx);
        Some(())
    }

    pub(in super::super) fn moved(&mut self, id: u64, result: Result<()>, mover: &mut Mover, cx: &mut Context) {
        let Batch { request: key, is_answered, .. } = self.batches[&id];
        let request = self.requests.get_mut(&key).expect("a request outlasts its batches");
        // Of a write that the target has answered, the answer tells the truth.
        let error = result.err().filter(|_| !is_answered || request.work.verb == Verb::Read);
        let error = error.map(|error| match request.channel {
            Some(stream) => self.channels[&stream].explain(error),
            None => error,
        });
        request.error = request.error.take().or(error.clone());
        self.update_batch(id, |it| it.is_moving = false);
        match error {
            Some(error) => self.break_off(key, error, mover, cx),
            None => self.review(key, mover, cx),
        }
    }

    /// Retires the batch if both the mover and the target are then done with it.
    pub(super) fn update_batch(&mut self, id: u64, change: impl FnOnce(&mut Batch)) {
        let Some(batch) = self.batches.get_mut(&id) else { return };
        change(batch);
        if batch.is_answered && !batch.is_moving {
            let request = self.requests.get_mut(&batch.request).expect("a request outlasts its batches");
            request.batches.retain(|&other| other != id);
            self.links.entry(request.link).and_modify(|link| link.load -= batch.load);
            self.batches.remove(&id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_is_bounded_in_pieces_and_in_bytes_and_splits_a_long_piece() {
        let piece = |from, len| Piece { from, to: from + 7, len };
        let mut rest = vec![piece(50, BATCH_BYTES_MAX), piece(20, 3), piece(10, 2), piece(0, 1)];
        assert_eq!(next_pieces(&mut rest, 2), [piece(0, 1), piece(10, 2)]);
        assert_eq!(next_pieces(&mut rest, 9), [piece(20, 3), piece(50, BATCH_BYTES_MAX - 3)]);
        assert_eq!(rest, [piece(47 + BATCH_BYTES_MAX, 3)]);
    }
}
