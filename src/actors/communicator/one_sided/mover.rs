//! Moves the pages of a batch out of memory or into it, for either side.
//!
//! Accelerator memory that the rails cannot reach goes through a chunk of host memory, in which the pages are packed.
//! The end that receives takes its chunk before the end that sends does, and each way has chunks of its own. So no
//! two devices wait for each other's.

use std::collections::VecDeque;

use slab::Slab;

use super::say;
use crate::actors::context::Context;
use crate::actors::message::{
    AccessMsg, Backing, Job, Layout, Msg, ReceiverMsg, Reply, SenderMsg, Service, Side, StagedCopy, Staging,
};
use crate::error::{Error, Result};
use crate::memory::Slice;
use crate::wire::{AccessNote, PeerId, Piece, StreamId, Tag};

/// One peer may hold this share of the chunks of each way, so that a silent one does not stop the others.
const PEER_SHARE: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    /// It says `Go` once its receive is posted.
    In,
    /// It follows that `Go`, which says whether the receive wants the pieces packed.
    Out { packed: bool },
}

pub(super) struct Move {
    pub(super) side: Side,
    pub(super) way: Way,
    pub(super) peer: PeerId,
    pub(super) stream: StreamId,
    pub(super) batch: u64,
    /// This end's places of the `pieces` lie within it.
    pub(super) buffer: Slice,
    pub(super) backing: Backing,
    pub(super) pieces: Vec<Piece>,
}

struct Open {
    work: Move,
    chunk: Option<Slice>,
    /// Its stream has been given up, and the id may be another's.
    is_orphan: bool,
}

/// The chunks of one way.
#[derive(Default)]
struct Chunks {
    free: Vec<Slice>,
    count: usize,
    /// A peer for each that is in use.
    holders: Vec<PeerId>,
    /// Moves that have none yet, oldest first.
    waiting: VecDeque<usize>,
}

#[derive(Default)]
pub(super) struct Mover {
    moves: Slab<Open>,
    /// In, and out.
    chunks: [Chunks; 2],
    staging: Option<Staging>,
}

impl Way {
    fn index(self) -> usize {
        usize::from(self != Self::In)
    }
}

impl Mover {
    pub(super) fn stage(&mut self, mut staging: Staging) {
        let mut chunks = std::mem::take(&mut staging.chunks);
        let halves = [chunks.split_off(chunks.len() / 2), chunks];
        self.chunks = halves.map(|free| Chunks { count: free.len(), free, ..Chunks::default() });
        self.staging = Some(staging);
    }

    /// Ends with one `Moved`.
    pub(super) fn start(&mut self, work: Move, cx: &mut Context) {
        let (way, is_staged) = (work.way.index(), work.buffer.is_staged());
        let id = self.moves.insert(Open { work, chunk: None, is_orphan: false });
        if is_staged {
            self.chunks[way].waiting.push_back(id);
            self.hand_out_chunks(way, cx);
        } else {
            self.post(id, cx);
        }
    }

    fn hand_out_chunks(&mut self, way: usize, cx: &mut Context) {
        loop {
            let Chunks { free, count, holders, waiting } = &mut self.chunks[way];
            let held_by = |peer| holders.iter().filter(|&&holder| holder == peer).count();
            let may_take = |&id: &usize| held_by(self.moves[id].work.peer) < count.div_ceil(PEER_SHARE);
            let next = (!free.is_empty()).then(|| waiting.iter().position(may_take)).flatten();
            let Some(id) = next.and_then(|at| waiting.remove(at)) else { return };
            let open = &mut self.moves[id];
            holders.push(open.work.peer);
            open.chunk = free.pop();
            if open.work.way == Way::In { self.post(id, cx) } else { self.copy(id, cx) }
        }
    }

    /// Gives the stream its job.
    fn post(&mut self, id: usize, cx: &mut Context) {
        let Open { work, chunk, .. } = &self.moves[id];
        let (tag, reply) = (Tag(work.batch as u32), Reply::Service(Service::Initiator, id as u64));
        let job = |buffer| Job { buffer, tag, backing: work.backing, reply };
        let first = work.pieces.iter().map(|piece| piece.to).min().unwrap_or(0);
        if let Way::Out { packed } = work.way {
            let place = |(at, &Piece { from, to, len }): (usize, &Piece)| Piece {
                from: if chunk.is_some() { at } else { from },
                to: if packed { at } else { to - first },
                len,
            };
            let layout = Box::new(Layout::new(Piece::packed(&work.pieces).map(place).collect()));
            let source = chunk.as_ref().unwrap_or(&work.buffer).clone();
            return cx.send(Msg::Sender(work.stream, SenderMsg::Scatter(job(source), layout)));
        }
        let end = work.pieces.iter().map(|piece| piece.to + piece.len).max().unwrap_or(0);
        let room = chunk.clone().or_else(|| work.buffer.part(first, end - first)).expect("pieces are checked");
        cx.send(Msg::Receiver(work.stream, ReceiverMsg::Receive(job(room))));
        say(work.stream, AccessNote::Go { batch: work.batch, packed: chunk.is_some() }, cx);
    }

    /// Has the pages copied into their chunk, or out of it.
    fn copy(&mut self, ticket: usize, cx: &mut Context) {
        let Open { work, chunk, .. } = &self.moves[ticket];
        let (chunk, buffer, is_in) = (chunk.clone().unwrap_or_default(), work.buffer.clone(), work.way == Way::In);
        let place = |(at, &piece)| if is_in { Piece { from: at, ..piece } } else { Piece { to: at, ..piece } };
        let (from, to) = if is_in { (chunk, buffer) } else { (buffer, chunk) };
        let copy = StagedCopy { ticket, from, to, pieces: Piece::packed(&work.pieces).map(place).collect() };
        if self.staging.as_ref().is_none_or(|staging| staging.copies.send(copy).is_err()) {
            cx.send(Msg::Access(AccessMsg::Copied(ticket, Err(Error::stopped()))));
        }
    }

    pub(super) fn copied(&mut self, id: usize, result: Result<()>, cx: &mut Context) {
        match self.moves[id] {
            Open { work: Move { way: Way::In, .. }, .. } => self.finish(id, result, cx),
            Open { is_orphan: false, .. } if result.is_ok() => self.post(id, cx),
            _ => self.finish(id, result.and(Err(Error::cancelled())), cx),
        }
    }

    pub(super) fn job_done(&mut self, id: usize, result: Result<()>, cx: &mut Context) {
        match self.moves[id] {
            Open { work: Move { way: Way::In, .. }, chunk: Some(_), .. } if result.is_ok() => self.copy(id, cx),
            _ => self.finish(id, result, cx),
        }
    }

    /// Comes before `stream` is released. Its moves end as their jobs and copies do.
    pub(super) fn abandon(&mut self, stream: StreamId, cx: &mut Context) {
        self.moves.iter_mut().filter(|(_, it)| it.work.stream == stream).for_each(|(_, it)| it.is_orphan = true);
        for way in 0..self.chunks.len() {
            let (gone, kept) = self.chunks[way].waiting.iter().partition(|&&id| self.moves[id].is_orphan);
            self.chunks[way].waiting = kept;
            gone.into_iter().for_each(|id| self.finish(id, Err(Error::cancelled()), cx));
        }
    }

    fn finish(&mut self, id: usize, result: Result<()>, cx: &mut Context) {
        let Open { work, chunk, .. } = self.moves.remove(id);
        cx.send(Msg::Access(AccessMsg::Moved(work.side, result)));
        if let Some(chunk) = chunk {
            let Chunks { free, holders, .. } = &mut self.chunks[work.way.index()];
            free.push(chunk);
            holders.iter().position(|&holder| holder == work.peer).map(|at| holders.swap_remove(at));
            self.hand_out_chunks(work.way.index(), cx);
        }
    }
}
