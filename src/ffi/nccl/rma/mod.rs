//! NCCL's RMA tables, and its GIN tables in proxy mode: puts, signals and gets between the windows of a group.
//!
//! The GPU or the program fills a queue of NCCL's, and a thread of NCCL's calls these entries. A *group* is what NCCL
//! calls a `collComm`. Each context is one more pointer to its group, so all contexts share the order of its puts.

mod entries;
mod group;
mod requests;
mod ring;
mod table;

pub use self::table::{GIN_V11, GIN_V13, GinTableV11, RMA_V14, RMA_V15, RmaTable};

use super::gpu::has_gpu;
use crate::api::Device;
use crate::config::Config;

/// Why the plugin would decline NCCL's RMA and GIN on these devices, if it would.
pub fn rma_obstacle(config: &Config, devices: &[Device]) -> Option<String> {
    if !config.nccl.rma {
        return Some("nccl.rma is false".into());
    }
    // Without a GPU only host memory can come.
    devices.iter().filter(|_| has_gpu()).find_map(|device| device.gpu_signals().err())
}
