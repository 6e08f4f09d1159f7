//! multirail as an NCCL net plugin.
