//! How two devices on one host find each other, and pass on the memory of their channel.
//!
//! Each device listens on an abstract Unix socket that is named for its incarnation. Such a name exists only within one
//! network namespace, so a connect to a device on another host, or in a container with a network of its own, is refused.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use super::ring::{self, Reader, Writer};
use super::segment::{self, Segment};
use crate::credentials::is_own_user;
use crate::wire::{Incarnation, PeerId};

/// The most offers that may wait to be taken. The peers of further ones use the rails.
const OFFERS_MAX: usize = 1024;
/// How many sockets one look covers.
const EVENTS_MAX: usize = 64;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const ONE_DESCRIPTOR: usize = rustix::cmsg_space!(ScmRights(1));

pub(crate) struct Broker {
    /// Only brokers that have the same can meet.
    scope: String,
    own: Incarnation,
    listener: OwnedFd,
    /// Connections that have been accepted, with the name of the far end, oldest first.
    offers: VecDeque<(Vec<u8>, OwnedFd)>,
    /// Has the socket of each channel.
    epoll: OwnedFd,
}

impl Broker {
    pub(crate) fn new(scope: &str, own: Incarnation) -> io::Result<Self> {
        let listener = socket_named(&name(scope, own, PeerId(0)))?;
        net::listen(&listener, OFFERS_MAX as i32)?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self { scope: scope.into(), own, listener, offers: VecDeque::new(), epoll })
    }

    /// Makes a channel for our session `peer` with the device `to`. `None` if that is not on this host, or is another user's.
    pub(crate) fn offer(&self, peer: PeerId, to: Incarnation) -> io::Result<Option<(Reader, Writer)>> {
        let socket = socket_named(&name(&self.scope, self.own, peer))?;
        match net::connect(&socket, &SocketAddrUnix::new_abstract_name(&name(&self.scope, to, PeerId(0)))?) {
            Ok(()) if is_own_user(&socket) => {}
            Ok(()) | Err(Errno::CONNREFUSED) => return Ok(None),
            Err(error) => return Err(error.into()),
        }
        let file = segment::new_file()?;
        let (files, mut space) = ([file.as_fd()], [MaybeUninit::uninit(); ONE_DESCRIPTOR]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(&socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
        self.join(peer, Segment::map(&file, socket)?, 0).map(Some)
    }

    /// Takes the channel that the device `from` has offered for the session that it calls `theirs`, and we `peer`.
    pub(crate) fn accept(&mut self, peer: PeerId, from: Incarnation, theirs: PeerId) -> io::Result<(Reader, Writer)> {
        let socket = self.find_offer(&name(&self.scope, from, theirs))?;
        let mut space = [MaybeUninit::uninit(); ONE_DESCRIPTOR];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        net::recvmsg(&socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        // The kernel leaves out a descriptor for which this process has no room.
        self.join(peer, Segment::map(&file.ok_or(Errno::MFILE)?, socket)?, 1)
    }

    fn find_offer(&mut self, wanted: &[u8]) -> io::Result<OwnedFd> {
        if let Some(at) = self.offers.iter().position(|(name, _)| name == wanted) {
            return Ok(self.offers.remove(at).expect("it has been found").1);
        }
        for _ in 0..=OFFERS_MAX {
            let (socket, address) = net::acceptfrom_with(&self.listener, FLAGS)?;
            let address = address.and_then(|address| SocketAddrUnix::try_from(address).ok());
            match address.as_ref().and_then(SocketAddrUnix::abstract_name).filter(|_| is_own_user(&socket)) {
                Some(name) if name == wanted => return Ok(socket),
                Some(name) => self.offers.push_back((name.into(), socket)),
                None => {}
            }
            if self.offers.len() > OFFERS_MAX {
                self.offers.pop_front();
            }
        }
        Err(io::Error::other("too many other connections are waiting"))
    }

    fn join(&self, peer: PeerId, segment: Segment, side: usize) -> io::Result<(Reader, Writer)> {
        let (token, events) = (epoll::EventData::new_u64(peer.0.into()), epoll::EventFlags::IN | epoll::EventFlags::ET);
        epoll::add(&self.epoll, &segment.socket, token, events)?;
        Ok(ring::join(segment, side))
    }

    /// Stops watching a channel, whose socket its writer or a forked child may keep open.
    pub(crate) fn forget(&self, reader: &Reader) {
        _ = epoll::delete(&self.epoll, reader.socket());
    }

    /// Turns readable when [`Self::stirred`] has a peer to give.
    pub(crate) fn wait_fd(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    /// Some of the peers whose sockets have had a wake-up or hung up. Ask [`Reader::has_hung_up`] of each.
    pub(crate) fn stirred(&self, mut each: impl FnMut(PeerId)) {
        let mut events = [MaybeUninit::uninit(); EVENTS_MAX];
        if let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())) {
            events.iter().for_each(|event| each(PeerId(event.data.u64() as u32)));
        }
    }
}

impl Reader {
    /// Reads the wake-ups that have come, and says whether either side has ended the channel.
    pub(crate) fn has_hung_up(&self) -> bool {
        loop {
            match net::recv(self.socket(), &mut [0; 64], RecvFlags::empty()) {
                Ok((0, _)) | Err(Errno::CONNRESET) => return true,
                Ok(_) | Err(Errno::INTR) => {}
                Err(_) => return false,
            }
        }
    }
}

/// A listener has session 0.
fn name(scope: &str, device: Incarnation, session: PeerId) -> Vec<u8> {
    format!("{scope}-{:016x}-{}", u64::from_le_bytes(device.0), session.0).into()
}

fn socket_named(name: &[u8]) -> io::Result<OwnedFd> {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
    net::bind(&socket, &SocketAddrUnix::new_abstract_name(name)?)?;
    Ok(socket)
}
