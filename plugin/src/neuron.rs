//! The tables of AWS's Neuron runtime.

use multirail::ffi::nccl::{self, neuron};

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = nccl::answer_to_nccl_net;

#[unsafe(export_name = "ncclNetPlugin_v5")]
static V5: neuron::TableV5 = neuron::V5;

#[unsafe(export_name = "ncclNetPlugin_v6")]
static V6: neuron::TableV6 = neuron::V6;
