//! What the plugin would find of GPUs, for `multirail doctor`.

use super::environment::GPUS;
use crate::api::Device;
use crate::platform::accelerator;

/// Whether the CUDA driver or the ROCm runtime finds a GPU.
pub fn has_gpu() -> bool {
    accelerator::find(GPUS).is_ok()
}

/// How a device of a runtime made from [`as_plugin`](super::as_plugin) reaches GPU memory, or why it does not.
pub fn gpu_direct(device: &Device) -> Result<String, String> {
    device.direct().map(|direct| direct.to_string()).map_err(String::from)
}
