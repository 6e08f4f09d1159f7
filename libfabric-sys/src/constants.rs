//! Flags, enumerators and error numbers.
#![allow(missing_docs)]

use std::ffi::c_int;

/// Declares constants, and lists them for the test against the C headers.
macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        pub(crate) const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),*];
    };
}

constants! {
    FI_MSG: u64 = 1 << 1;
    FI_RMA: u64 = 1 << 2;
    FI_TAGGED: u64 = 1 << 3;
    FI_WRITE: u64 = 1 << 9;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_REMOTE_WRITE: u64 = 1 << 13;
    FI_REMOTE_CQ_DATA: u64 = 1 << 17;
    FI_COMPLETION: u64 = 1 << 24;
    FI_DELIVERY_COMPLETE: u64 = 1 << 28;
    FI_PROV_ATTR_ONLY: u64 = 1 << 54;

    FI_CONTEXT2: u64 = 1 << 52;
    FI_RX_CQ_DATA: u64 = 1 << 56;
    FI_CONTEXT: u64 = 1 << 59;

    FI_MR_LOCAL: c_int = 1 << 2;
    FI_MR_VIRT_ADDR: c_int = 1 << 4;
    FI_MR_ALLOCATED: c_int = 1 << 5;
    FI_MR_PROV_KEY: c_int = 1 << 6;
    FI_MR_ENDPOINT: c_int = 1 << 9;

    FI_SOCKADDR: u32 = 1;
    FI_SOCKADDR_IN: u32 = 2;
    FI_SOCKADDR_IN6: u32 = 3;
    FI_ADDR_STR: u32 = 9;

    FI_ADDR_UNSPEC: u64 = u64::MAX;
    FI_ADDR_NOTAVAIL: u64 = u64::MAX;

    FI_AV_MAP: c_int = 1;
    FI_AV_TABLE: c_int = 2;
    FI_BUS_PCI: c_int = 1;
    FI_CQ_FORMAT_DATA: c_int = 3;
    FI_EP_RDM: c_int = 3;
    FI_PROGRESS_AUTO: c_int = 1;
    FI_PROGRESS_MANUAL: c_int = 2;
    FI_RM_ENABLED: c_int = 2;
    FI_THREAD_DOMAIN: c_int = 3;
    FI_WAIT_NONE: c_int = 0;
    FI_WAIT_SET: c_int = 2;
    FI_WAIT_FD: c_int = 3;

    FI_GETWAIT: c_int = 5;
    FI_ENABLE: c_int = 6;

    FI_EAGAIN: c_int = libc::EAGAIN;
    FI_ENODATA: c_int = libc::ENODATA;
    FI_ENOMEM: c_int = libc::ENOMEM;
    FI_ETIMEDOUT: c_int = libc::ETIMEDOUT;
    FI_EAVAIL: c_int = 259;
}
