//! NCCL's net plugin ABI, versions 6 to 12, and the tables that NCCL finds beside it. `docs/nccl.md` says how it behaves.
//!
//! A function with a `_vN` suffix has the signature that the entry has from version N on.
//!
//! # Safety
//! Every `unsafe extern` function here asks the same of its caller, and calls that *NCCL's contract*:
//! each pointer is NULL or valid as NCCL's header describes it; a comm, registration or request
//! came from this plugin and has not been closed, deregistered or reported done; no two calls use
//! one request or one handle at once; and no call on a comm overlaps its close.

mod abort;
mod bandwidth;
mod comm;
mod connection;
mod devices;
mod environment;
mod flush;
mod gpu;
mod lifecycle;
mod listing;
mod logger;
mod memory;
mod memory_file;
mod name;
pub mod neuron;
mod profiler;
mod properties;
mod protocols;
mod reload;
mod rma;
mod setup;
mod status;
mod table;
mod transfer;
mod tuner;
mod unflushed;

pub use environment::as_plugin;
pub use gpu::{gpu_direct, has_gpu};
pub use name::answer_to_nccl_net;
pub use rma::{GIN_V11, GIN_V13, GinTableV11, RMA_V14, RMA_V15, RmaTable, rma_obstacle};
pub use table::{Table, V6, V7, V8, V9, V10, V11, V12};
pub use tuner::{TUNER_V2, TUNER_V3, TUNER_V4, TUNER_V5, TUNER_V6, TunerTable};
