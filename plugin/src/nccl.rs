//! NCCL's tables.

use multirail::ffi::nccl::{self, GinTableV11, RmaTable, Table, TunerTable};

/// NCCL reads a table's name before it calls anything, so the name is chosen as the library loads.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = nccl::answer_to_nccl_net;

macro_rules! export {
    ($type:ty: $($symbol:ident = $table:ident),*) => {$(
        #[unsafe(no_mangle)]
        static $symbol: $type = nccl::$table;
    )*};
}

export! {
    Table:
    ncclNetPlugin_v6 = V6,
    ncclNetPlugin_v7 = V7,
    ncclNetPlugin_v8 = V8,
    ncclNetPlugin_v9 = V9,
    ncclNetPlugin_v10 = V10,
    ncclNetPlugin_v11 = V11,
    ncclNetPlugin_v12 = V12
}

export! {
    TunerTable:
    ncclTunerPlugin_v2 = TUNER_V2,
    ncclTunerPlugin_v3 = TUNER_V3,
    ncclTunerPlugin_v4 = TUNER_V4,
    ncclTunerPlugin_v5 = TUNER_V5,
    ncclTunerPlugin_v6 = TUNER_V6
}

export! { RmaTable: ncclRmaPlugin_v14 = RMA_V14, ncclRmaPlugin_v15 = RMA_V15, ncclGinPlugin_v13 = GIN_V13 }
export! { GinTableV11: ncclGinPlugin_v11 = GIN_V11 }
