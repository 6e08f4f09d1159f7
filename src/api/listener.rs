//! Making streams: listening, accepting and connecting.

use std::sync::{Arc, Mutex, PoisonError};

use super::engine::{Engine, random};
use super::stream::End;
use super::{Device, Handle, Receiver, Sender};
use crate::actors::DeviceMsg;
use crate::error::{Error, ErrorKind, Result};
use crate::slot::Slot;
use crate::wire::{ListenerId, StreamId};

impl Device {
    pub(crate) fn listen(&self) -> Result<Listener> {
        let (engine, id) = (self.engine()?.clone(), ListenerId(random()?));
        engine.call(|done| DeviceMsg::Listen(id, done))?;
        Ok(Listener { device: self.clone(), engine, id, accepting: Mutex::new(None) })
    }

    pub(crate) fn connect(&self, handle: &Handle) -> Result<Connecting> {
        let engine = self.engine()?;
        if handle.0.family != engine.family {
            let (peer, provider) = (&handle.0.process, &engine.provider);
            let message =
                format!("peer {peer} does not use the provider {provider}; set MULTIRAIL_PROVIDER alike at both ends");
            return Err(Error::new(ErrorKind::Refused, message));
        }
        let (accepted, to) = (Slot::new(), Box::new(handle.0.clone()));
        let id = engine.call(|opened| DeviceMsg::Connect { to, opened, accepted: accepted.promise() })?;
        Ok(Connecting { end: Some(End::new(self.clone(), engine.clone(), id)), accepted })
    }
}

/// Takes connections until it is dropped. Streams that it has given out live on.
pub(crate) struct Listener {
    device: Device,
    engine: Arc<Engine>,
    id: ListenerId,
    /// The request for the next stream. It lives here, so that no caller can walk off with one.
    accepting: Mutex<Option<Slot<StreamId>>>,
}

impl Listener {
    pub(crate) fn handle(&self) -> Handle {
        Handle(self.engine.identity.invitation(self.id, self.engine.family))
    }

    pub(crate) fn try_accept(&self) -> Result<Option<Receiver>> {
        let mut accepting = self.accepting.lock().unwrap_or_else(PoisonError::into_inner);
        accepting.get_or_insert_with(|| self.engine.ask(|accepted| DeviceMsg::Accept(self.id, accepted)));
        accepting.take_if(|slot| self.engine.test(slot)).map(|slot| self.receiver(&slot)).transpose()
    }

    fn receiver(&self, accepted: &Slot<StreamId>) -> Result<Receiver> {
        accepted.read(|id| *id).map(|id| Receiver(End::new(self.device.clone(), self.engine.clone(), id)))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let accepting = self.accepting.get_mut().unwrap_or_else(PoisonError::into_inner).take();
        self.engine.call_from_drop(|done| DeviceMsg::Unlisten { listener: self.id, accepting, done });
    }
}

/// A connection that the peer has yet to accept. Dropping it gives the attempt up.
pub(crate) struct Connecting {
    end: Option<End>,
    accepted: Slot<()>,
}

impl Connecting {
    /// Gives the sender once.
    pub(crate) fn try_finish(&mut self) -> Result<Option<Sender>> {
        if !self.end.as_ref().is_some_and(|end| end.engine().test(&self.accepted)) {
            return Ok(None);
        }
        self.accepted.read(|()| self.end.take().map(Sender))
    }
}
