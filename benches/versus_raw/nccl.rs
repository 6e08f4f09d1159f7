//! multirail, driven through its NCCL table.

use crate::Result;
use crate::arena::Arena;
use crate::exchange::{Link, WINDOW, check_size};
use crate::plugin::{Comm, HANDLE_BYTES, Plugin, Request, meet};

/// One connection each way.
pub(crate) struct Nccl {
    plugin: Plugin,
    pub(crate) outbound: Comm,
    pub(crate) inbound: Comm,
    sends: [Option<Request>; WINDOW],
    receives: [Option<Request>; WINDOW],
}

impl Nccl {
    /// Each direction gets an arena for a window of messages of up to `room` bytes.
    /// `trade` takes this side's handle, and gives the one to connect to.
    pub(crate) fn connect(
        speaker: &'static str,
        room: usize,
        trade: impl FnOnce(Vec<u8>) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        let plugin = Plugin::open(None, 0, speaker)?;
        let mut handle = [0; HANDLE_BYTES];
        let listener = plugin.listen(&mut handle)?;
        let theirs = trade(handle.into())?;
        let mut handle = theirs[..].try_into()?;
        let (outbound, inbound) = meet(|| plugin.try_connect(&mut handle), || plugin.try_accept(&listener), || Ok(()))?;
        plugin.close_listener(listener)?;
        let outbound = plugin.register(outbound, Arena::new(WINDOW * room)?)?;
        let inbound = plugin.register(inbound, Arena::new(WINDOW * room)?)?;
        Ok(Self { plugin, outbound, inbound, sends: Default::default(), receives: Default::default() })
    }

    pub(crate) fn close(self) -> Result<()> {
        self.plugin.close(self.outbound, self.inbound)
    }
}

impl Link for Nccl {
    fn try_send(&mut self, number: usize, size: usize) -> Result<bool> {
        let slot = number % WINDOW;
        self.sends[slot] = self.plugin.try_send(&self.outbound, size, slot)?;
        Ok(self.sends[slot].is_some())
    }

    fn try_receive(&mut self, number: usize, room: usize) -> Result<bool> {
        let slot = number % WINDOW;
        self.receives[slot] = self.plugin.try_receive(&self.inbound, room, slot)?;
        Ok(self.receives[slot].is_some())
    }

    fn sent(&mut self, number: usize) -> Result<bool> {
        let request = self.sends[number % WINDOW].as_ref().expect("only a posted send is tested");
        Ok(self.plugin.test(request)?.is_some())
    }

    fn received(&mut self, number: usize, size: usize) -> Result<bool> {
        let request = self.receives[number % WINDOW].as_ref().expect("only a posted receive is tested");
        let Some(seen) = self.plugin.test(request)? else { return Ok(false) };
        check_size(seen.try_into()?, size).map(|()| true)
    }

    /// NCCL makes no call without a request either.
    fn idle(&mut self) -> Result<()> {
        Ok(())
    }
}
