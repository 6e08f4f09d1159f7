//! NCCL's tables.

use multirail::ffi::nccl::{self, Table};

/// NCCL reads a table's name before it calls anything, so the name is chosen as the library loads.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = nccl::answer_to_nccl_net;

macro_rules! export {
    ($($symbol:ident = $table:ident),*) => {$(
        #[unsafe(no_mangle)]
        static $symbol: Table = nccl::$table;
    )*};
}

export! {
    ncclNetPlugin_v6 = V6,
    ncclNetPlugin_v7 = V7,
    ncclNetPlugin_v8 = V8,
    ncclNetPlugin_v9 = V9,
    ncclNetPlugin_v10 = V10,
    ncclNetPlugin_v11 = V11,
    ncclNetPlugin_v12 = V12
}
