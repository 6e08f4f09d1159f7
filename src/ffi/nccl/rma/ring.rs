//! A stream from each rank of a group to the next. It carries the keys of new windows, and news of a dead rank.
//!
//! A rank that waits for a signal posts nothing, and so could not tell that the sender has died. But each rank keeps a
//! receive posted here, so some neighbour notices every death, and passes the word on.

use std::time::Duration;

use bytes::Bytes;

use crate::api::{Device, Handle, Listener, Receiver, Request, Sender};
use crate::config::printable;
use crate::error::{Error, ErrorKind, Result};

/// The first byte of a message. A failure goes on with the rank that is at fault, as a `u32`, and the error.
const ITEM: u8 = 0;
const FAILURE: u8 = 1;
const MESSAGE_MAX: usize = 1024;
const NOBODY: usize = u32::MAX as usize;

/// A rank, and what has become of it.
type Fault = (usize, Error);

fn blame(rank: usize, error: Error) -> Fault {
    (rank, error.about(&format!("rank {rank}")))
}

pub(super) struct Ring {
    rank: usize,
    ranks: usize,
    to_next: Sender,
    from_previous: Receiver,
    receive: Request<Result<Bytes>>,
    /// An item that came before this rank began to gather. It waits for ours, so at most one for each rank can.
    early: Vec<Bytes>,
    failure: Option<Fault>,
    /// It was this rank that saw the failure first.
    pub(super) is_witness: bool,
}

impl Ring {
    /// Every rank calls it at about the same time, so the previous one gets `patience` to do so.
    pub(super) fn join(
        device: &Device,
        listener: &Listener,
        handles: &[Handle],
        rank: usize,
        patience: Option<Duration>,
    ) -> Result<Self> {
        let ranks = handles.len();
        let to_next = device.connect(&handles[(rank + 1) % ranks]).wait()?;
        let from_previous = listener.accept().wait_timeout(patience.unwrap_or(Duration::MAX)).unwrap_or_else(|| {
            let (previous, seconds) = ((rank + ranks - 1) % ranks, patience.unwrap_or_default().as_secs_f64());
            Err(Error::new(ErrorKind::PeerLost, format!("rank {previous} has not joined the group within {seconds} s")))
        })?;
        let (receive, early) = (from_previous.recv_bytes(MESSAGE_MAX), Vec::new());
        Ok(Self { rank, ranks, to_next, from_previous, receive, early, failure: None, is_witness: false })
    }

    /// Blocks until every rank has given its `own`, and returns them by rank.
    pub(super) fn gather(&mut self, own: &[u8]) -> Result<Vec<Bytes>> {
        let (mut items, mut at) = (vec![Bytes::new(); self.ranks], self.rank);
        items[at] = Bytes::copy_from_slice(own);
        for _ in 1..self.ranks {
            let sent = self.to_next.send_bytes([&[ITEM], &items[at][..]].concat());
            at = (at + self.ranks - 1) % self.ranks;
            let next = (self.rank + 1) % self.ranks;
            let item = self.next_item().and_then(|item| sent.wait().map(|_| item).map_err(|it| blame(next, it.error)));
            items[at] = item.inspect_err(|failure| self.pass_on(failure)).map_err(|(_, error)| error)?;
        }
        Ok(items)
    }

    fn next_item(&mut self) -> Result<Bytes, Fault> {
        while self.early.is_empty() {
            self.failure.clone().map_or(Ok(()), Err)?;
            if let Some(message) = self.receive.wait_timeout(Duration::MAX) {
                self.take(message);
            }
        }
        Ok(self.early.remove(0))
    }

    /// The rank that has died, once one has. One that has closed the group or exited is no failure until it is needed.
    pub(super) fn check(&mut self) -> Option<&Fault> {
        if let Some(message) = self.failure.is_none().then(|| self.receive.test()).flatten() {
            self.take(message);
        }
        self.failure.as_ref().filter(|(_, error)| !error.is_orderly())
    }

    fn take(&mut self, message: Result<Bytes>) {
        let fault = match message {
            Ok(bytes) if bytes.first() == Some(&ITEM) && self.early.len() < self.ranks => {
                self.receive = self.from_previous.recv_bytes(MESSAGE_MAX);
                return self.early.push(bytes.slice(1..));
            }
            Ok(bytes) => {
                let ([_, rank @ ..], text) = bytes.split_first_chunk::<5>().unwrap_or((&[0; 5], &[]));
                let error = Error::new(ErrorKind::PeerLost, printable(&String::from_utf8_lossy(text)));
                (u32::from_le_bytes(*rank) as usize, error)
            }
            Err(error) => {
                self.is_witness = true;
                blame((self.rank + self.ranks - 1) % self.ranks, error)
            }
        };
        if !fault.1.is_orderly() {
            self.pass_on(&fault);
        }
        self.failure = Some(fault);
    }

    /// This rank lives on, so the others are given none to count as dead.
    pub(super) fn give_up(&self, cause: &str) {
        self.pass_on(&(NOBODY, Error::new(ErrorKind::PeerLost, format!("rank {} has failed: {cause}", self.rank))));
    }

    /// A rank posts no receive after a failure, so the news goes round once.
    fn pass_on(&self, (rank, error): &Fault) {
        let mut message = [&[FAILURE][..], &(*rank as u32).to_le_bytes(), error.to_string().as_bytes()].concat();
        message.truncate(MESSAGE_MAX);
        drop(self.to_next.send_bytes(message));
    }
}
