//! Making streams: listening, accepting and connecting.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex, PoisonError};

use super::engine::{Engine, random};
use super::rendezvous::Publisher;
use super::request::Stop;
use super::stream::End;
use super::{Device, Handle, Receiver, Request, Sender};
use crate::actors::{Condition, DeviceMsg, Msg};
use crate::error::Result;
use crate::request::Slot;
use crate::wire::ListenerId;

impl Device {
    /// Starts taking connections.
    pub fn listen(&self) -> Result<Listener> {
        let (engine, id) = (self.engine()?.clone(), ListenerId(random()?));
        engine.call(|done| DeviceMsg::Listen(id, done))?;
        let (publishers, accepting) = Default::default();
        Ok(Listener { device: self.clone(), engine, id, publishers, accepting })
    }

    /// Opens a stream to a listener. It succeeds once the peer's runtime has queued the connection.
    pub fn connect(&self, handle: &Handle) -> Request<Result<Sender>> {
        let start = || {
            let engine = self.engine()?;
            engine.check_provider(&handle.0)?;
            let (accepted, to) = (Slot::new(), Box::new(handle.0.clone()));
            let id = engine.call(|opened| DeviceMsg::Connect { to, opened, accepted: accepted.promise() })?;
            let sender = Sender(End::new(self.clone(), engine.clone(), id, true));
            Ok(Request::new(engine, accepted, Stop::Now, |result| result.map(|()| sender)))
        };
        start().unwrap_or_else(|error| Request::over(Err(error)))
    }
}

/// Takes connections until it is dropped. Streams that it has given out live on.
pub struct Listener {
    device: Device,
    engine: Arc<Engine>,
    id: ListenerId,
    publishers: Vec<Publisher>,
    /// For `try_accept`.
    accepting: Mutex<Option<Request<Result<Receiver>>>>,
}

impl Listener {
    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    /// What others need to connect. It serves any number of them.
    pub fn handle(&self) -> Handle {
        Handle(self.engine.identity.invitation(self.id, self.engine.family))
    }

    /// Hands the handle to anyone who connects to this TCP address, as [`Handle::fetch`] does, for
    /// as long as the listener lives. Returns the address, which tells what a port of 0 became.
    pub fn publish(&mut self, address: impl ToSocketAddrs) -> Result<SocketAddr> {
        let (publisher, address) = Publisher::start(address, &self.handle())?;
        self.publishers.push(publisher);
        Ok(address)
    }

    /// Takes the next connection.
    pub fn accept(&self) -> Request<Result<Receiver>> {
        let (device, engine, id) = (self.device.clone(), self.engine.clone(), self.id);
        let slot = engine.ask(|accepted| DeviceMsg::Accept(id, accepted));
        let give_back = Stop::GiveBack(Box::new(move |slot| Msg::Device(DeviceMsg::Unaccept(id, slot))));
        Request::new(&self.engine, slot, give_back, |stream| Ok(Receiver(End::new(device, engine, stream?, false))))
    }

    /// Has an offer with any other condition fail, and an accept with it. Call it before the handle is given out.
    pub(crate) fn require(&self, condition: Condition) {
        self.engine.executor.send(Msg::Device(DeviceMsg::Require(self.id, condition)));
    }

    pub(crate) fn try_accept(&self) -> Result<Option<Receiver>> {
        let mut accepting = self.accepting.lock().unwrap_or_else(PoisonError::into_inner);
        let outcome = accepting.get_or_insert_with(|| self.accept()).test();
        accepting.take_if(|_| outcome.is_some());
        outcome.transpose()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.engine.executor.send(Msg::Device(DeviceMsg::Unlisten(self.id)));
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("device", &self.device).finish_non_exhaustive()
    }
}
