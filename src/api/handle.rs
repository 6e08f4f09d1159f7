//! The address of a listener, in a form that can be passed around.

use crate::error::Result;
use crate::wire::Invitation;

/// Names a listener. Get it to the other side by any means, and connect to it there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Handle(pub(super) Invitation);

impl Handle {
    /// The length of a handle as bytes.
    pub(crate) const LEN: usize = Invitation::LEN;

    pub(crate) fn to_bytes(&self) -> [u8; Self::LEN] {
        self.0.encode()
    }

    /// Refuses bytes that are damaged, or come from another wire version.
    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Invitation::decode(bytes).map(Self)
    }
}
