"""The installed wheel beside NIXL's. scripts/test-wheel runs this, with the variables of `multirail env`."""

import unittest

from agent import Process, pattern

SIZE = 4 << 20
LOOPBACK_ONLY = {"MULTIRAIL_INTERFACES": "lo", "UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp,self"}


class Wheel(unittest.TestCase):
    def write_through(self, backend: str) -> None:
        near, far = (Process(name, backend, variables=LOOPBACK_ONLY) for name in ["prefill", "decode"])
        for agent in [near, far]:
            self.addCleanup(agent.log.close)
            self.addCleanup(agent.close)
        here, there = near.allocate(SIZE, 1), far.allocate(SIZE, 2)
        near.meet(far)
        near.run(near.prepare("WRITE", far.name, [(here, there, SIZE)], b"written"))
        self.assertEqual(far.await_notices(1), [(near.name, b"written")])
        self.assertTrue(far.contents(there) == pattern(1, SIZE).tobytes())

    def test_nixl_finds_multirail(self) -> None:
        self.write_through("MULTIRAIL")

    def test_nixl_still_finds_ucx(self) -> None:
        self.write_through("UCX")
