"""One NIXL agent writes into another's memory through multirail. Both are in this process, to keep it short.

usage: pip install --no-deps nixl-cu12==1.5.2 numpy
       eval "$(multirail env)" && MULTIRAIL_INTERFACES=lo python nixl_write.py
"""

import numpy as np
from nixl_cu12._api import nixl_agent, nixl_agent_config

SIZE = 1 << 20

prefill, decode = (nixl_agent(name, nixl_agent_config(backends=["MULTIRAIL"])) for name in ["prefill", "decode"])
source, target = np.random.default_rng().integers(256, size=SIZE, dtype=np.uint8), np.zeros(SIZE, np.uint8)
prefill.register_memory([(source.ctypes.data, SIZE, 0, "")], "DRAM")
decode.register_memory([(target.ctypes.data, SIZE, 0, "")], "DRAM")

# Between processes, the program carries the metadata and the target's address across by its own means.
peer = prefill.add_remote_agent(decode.get_agent_metadata())
here, there = (prefill.get_xfer_descs([(array.ctypes.data, SIZE, 0)], "DRAM") for array in [source, target])

transfer = prefill.initialize_xfer("WRITE", here, there, peer, b"cache 7 is ready")
prefill.transfer(transfer)
# A failure raises an exception.
while prefill.check_xfer_state(transfer) == "PROC":
    pass
prefill.release_xfer_handle(transfer)

while not (notices := decode.get_new_notifs()):
    pass
assert (source == target).all()
print(f"decode has {SIZE} bytes, and the notices {notices}")
