//! Flags, enumerators and error numbers.
#![allow(missing_docs)]

use std::ffi::c_int;

/// Declares constants, and lists them as `$list` for the test against the C headers.
macro_rules! constants {
    ($list:ident: $($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        pub(crate) const $list: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),*];
    };
}

constants! { CONSTANTS:
    FI_MSG: u64 = 1 << 1;
    FI_RMA: u64 = 1 << 2;
    FI_TAGGED: u64 = 1 << 3;
    FI_READ: u64 = 1 << 8;
    FI_WRITE: u64 = 1 << 9;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_REMOTE_READ: u64 = 1 << 12;
    FI_REMOTE_WRITE: u64 = 1 << 13;
    FI_REMOTE_CQ_DATA: u64 = 1 << 17;
    FI_COMPLETION: u64 = 1 << 24;
    FI_DELIVERY_COMPLETE: u64 = 1 << 28;
    FI_HMEM: u64 = 1 << 47;
    FI_REMOTE_COMM: u64 = 1 << 52;
    FI_PROV_ATTR_ONLY: u64 = 1 << 54;

    FI_CONTEXT2: u64 = 1 << 52;
    FI_RX_CQ_DATA: u64 = 1 << 56;
    FI_CONTEXT: u64 = 1 << 59;

    FI_ORDER_SAW: u64 = 1 << 7;

    FI_MR_LOCAL: c_int = 1 << 2;
    FI_MR_VIRT_ADDR: c_int = 1 << 4;
    FI_MR_ALLOCATED: c_int = 1 << 5;
    FI_MR_PROV_KEY: c_int = 1 << 6;
    FI_MR_ENDPOINT: c_int = 1 << 9;
    FI_MR_HMEM: c_int = 1 << 10;
    FI_KEY_NOTAVAIL: u64 = u64::MAX;

    FI_HMEM_SYSTEM: c_int = 0;
    FI_HMEM_CUDA: c_int = 1;
    FI_HMEM_ROCR: c_int = 2;
    FI_HMEM_NEURON: c_int = 4;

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
    FI_OPT_ENDPOINT: c_int = 0;

    FI_EAGAIN: c_int = libc::EAGAIN;
    FI_ENODATA: c_int = libc::ENODATA;
    FI_ENOMEM: c_int = libc::ENOMEM;
    FI_ETIMEDOUT: c_int = libc::ETIMEDOUT;
    FI_EAVAIL: c_int = 259;
}

// Not in the headers of 1.17. A library that does not know an option refuses it.
constants! { NEWER_CONSTANTS:
    FI_MR_DMABUF: u64 = 1 << 40;

    FI_OPT_CUDA_API_PERMITTED: c_int = 10;
    FI_OPT_SHARED_MEMORY_PERMITTED: c_int = 11;
    FI_OPT_MAX_MSG_SIZE: c_int = 12;
    FI_OPT_MAX_TAGGED_SIZE: c_int = 13;
    FI_OPT_MAX_RMA_SIZE: c_int = 14;
    FI_OPT_INJECT_MSG_SIZE: c_int = 16;
    FI_OPT_EFA_RNR_RETRY: c_int = -(0xefa << 16);
    FI_OPT_EFA_EMULATED_WRITE: c_int = -(0xefa << 16) + 2;
    FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES: c_int = -(0xefa << 16) + 5;
    FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES: c_int = -(0xefa << 16) + 6;
}

/// Keeps a registration out of the provider's cache, so that closing it takes its key back. It is not in the
/// installed headers, and has had this value in libfabric's `ofi_mr.h` from 1.17 to 2.6.
pub const OFI_MR_NOCACHE: u64 = 1 << 60;
