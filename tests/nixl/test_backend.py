"""The back end under NIXL's real Python API. scripts/nixl-test runs this, on loopback or on one of the RDMA beds."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
import unittest
from pathlib import Path

from agent import PATIENCE, Failed, Process, pattern

BED = os.environ.get("TEST_BED")
STAND_INS = Path(os.environ["TEST_STAND_INS"])
RAILBED = Path(__file__).parents[2] / "scripts/railbed"
INTERFACES = {None: ["lo", "lo"], "efa": ["rdmap16s0,rdmap17s0"] * 2, "verbs": ["ra0,ra1", "rb0,rb1"]}[BED]
PAGE = 4096
# The verbs bed is emulated, and slow.
SIZE = (1 if BED == "verbs" else 8) << 20


class Case(unittest.TestCase):
    def start(self, side, name=None, variables=None, **options):
        variables = {"MULTIRAIL_INTERFACES": INTERFACES[side], "MULTIRAIL_LOG_LEVEL": "info"} | (variables or {})
        agent = Process(name or ["prefill", "decode"][side], variables=variables, **options)
        self.addCleanup(self.stop, agent)
        return agent

    def stop(self, agent):
        agent.child.send_signal(signal.SIGCONT)
        self.assertIn(agent.close(), [0, -signal.SIGKILL], agent.output())
        agent.log.close()

    def pair(self, agents=None, size=SIZE, **memory):
        """Two agents, each with memory of its own pattern. The first knows the second."""
        self.near, self.far = agents or (self.start(0), self.start(1))
        self.here, self.there = self.near.allocate(size, 1, **memory), self.far.allocate(size, 2, **memory)
        self.near.meet(self.far)
        self.size, self.media = size, [memory.get("medium", "DRAM")] * 2

    def shuffled(self, operation, page=PAGE, notice=b"", peer=None):
        """Prepares a transfer of all pages, each to a random place."""
        places = random.Random(page).sample(range(0, self.size, page), self.size // page)
        self.pages = [(local * page, remote, page) for local, remote in enumerate(places)]
        pages = [(self.here + local, self.there + remote, size) for local, remote, size in self.pages]
        return self.near.prepare(operation, peer or self.far.name, pages, notice, self.media)

    def check_landed(self, side, seed):
        """Both ends of each page hold what that side's pattern has there."""
        ends, expected = (
            (self.near.contents(self.here), self.far.contents(self.there)),
            pattern(seed, self.size).tobytes(),
        )
        for page in self.pages:
            found = [end[at : at + page[2]] for end, at in zip(ends, page[:2], strict=True)]
            self.assertTrue(found == [expected[page[side] : page[side] + page[2]]] * 2, page)

    def move_both_ways(self, page=PAGE):
        for seed, side, operation in [(3, 0, "WRITE"), (4, 1, "READ")]:
            transfer = self.shuffled(operation, page, operation.encode())
            [self.near, self.far][side].fill([self.here, self.there][side], seed)
            self.near.post(transfer)
            self.assertEqual(self.far.await_notices(1), [(self.near.name, operation.encode())])
            self.check_landed(side, seed)
            self.near.wait(transfer)

    def await_output(self, agent, text):
        deadline = time.monotonic() + PATIENCE
        while text not in agent.output():
            self.assertLess(time.monotonic(), deadline, f"no {text!r} in:\n{agent.output()}")
            time.sleep(0.01)


class Transfers(Case):
    def test_pages_move_both_ways_before_their_notice(self):
        self.pair()
        for page in [PAGE, 64 << 10, SIZE]:
            self.move_both_ways(page)

    def test_a_transfer_spans_registrations_and_is_posted_again(self):
        near, far = self.start(0), self.start(1)
        layers = [(near.allocate(4 * PAGE, seed), far.allocate(4 * PAGE, 0)) for seed in range(5)]
        near.meet(far)
        pages = [(here + at, there + at, PAGE) for at in [0, 2 * PAGE, PAGE, 3 * PAGE] for here, there in layers]
        transfer = near.prepare("WRITE", far.name, pages, b"\0layers")
        for seed in [7, 8]:
            near.fill(layers[3][0], seed)
            near.run(transfer)
            self.assertEqual(far.await_notices(1), [(near.name, b"\0layers")])
            self.assertTrue(all(near.contents(here) == far.contents(there) for here, there in layers))

    def test_an_agent_reaches_its_own_memory(self):
        agent = self.start(0)
        self.near = self.far = agent
        self.here, self.there = agent.allocate(SIZE, 1), agent.allocate(SIZE, 2)
        self.size, self.media = SIZE, ["DRAM"] * 2
        self.move_both_ways()

    def test_notices_keep_their_order_and_outlive_their_sender(self):
        self.pair()
        texts = [bytes([number]) * (number * 200) for number in range(200)]
        for text in texts:
            self.near.call("send_notif", self.far.name, text)
        self.assertEqual(self.near.close(), 0)
        self.assertTrue(self.far.await_notices(len(texts)) == [(self.near.name, text) for text in texts])

    def test_notices_outlive_the_removal_of_their_peer_and_an_exit_that_destroys_nothing(self):
        self.pair()
        texts = [b"%d" % number for number in range(500)]
        self.far.child.send_signal(signal.SIGSTOP)
        for text in texts:
            self.near.call("send_notif", self.far.name, text)
        self.near.call("remove_remote_agent", self.far.name)
        self.near.connection.send(("exit_as_c_does", (), {}))
        time.sleep(0.5)
        self.far.child.send_signal(signal.SIGCONT)
        self.assertEqual(self.near.close(), 0)
        self.assertTrue(self.far.await_notices(len(texts)) == [(self.near.name, text) for text in texts])

    def test_the_other_protocol_and_placement_work_too(self):
        variables = {"MULTIRAIL_PROTOCOL": "sendrecv", "MULTIRAIL_PLACEMENT": "shared"}
        self.pair([self.start(side, variables=variables) for side in [0, 1]])
        self.move_both_ways(16 << 10)


class Faults(Case):
    def test_memory_that_was_deregistered_is_refused_and_unchanged(self):
        self.pair()
        write, read = self.shuffled("WRITE"), self.shuffled("READ")
        self.far.deregister(self.there)
        for transfer in [write, read]:
            with self.assertRaisesRegex(Failed, "(?s)NOT_ALLOWED.*the token has been revoked"):
                self.near.run(transfer)
        self.assertTrue(self.far.contents(self.there) == pattern(2, SIZE).tobytes())
        self.assertTrue(self.near.contents(self.here) == pattern(1, SIZE).tobytes())

    def test_a_notice_that_fails_after_its_call_has_returned_is_logged(self):
        self.pair()
        self.near.run(self.shuffled("WRITE"))
        self.far.child.send_signal(signal.SIGSTOP)
        self.near.call("send_notif", self.far.name, b"last")
        self.far.child.kill()
        self.await_output(self.near, "a notice was not delivered")

    def test_a_release_frees_the_memory_while_the_peer_is_stopped_and_spares_other_transfers(self):
        self.pair(size=4 * SIZE)
        spare = self.near.allocate(PAGE, 9)
        self.near.run(self.near.prepare("READ", self.far.name, [(spare, self.there, PAGE)]))
        read, other = self.shuffled("READ"), self.near.prepare("READ", self.far.name, [(spare, self.there + 1, PAGE)])
        self.near.post(read)
        self.far.child.send_signal(signal.SIGSTOP)
        self.near.post(other)
        self.near.release(read)
        self.near.fill(self.here, 5)
        self.far.child.send_signal(signal.SIGCONT)
        self.near.wait(other)
        self.near.run(other, 20)
        self.assertTrue(self.near.contents(spare) == pattern(2, self.size)[1 : PAGE + 1].tobytes())
        self.assertTrue(self.near.contents(self.here) == pattern(5, self.size).tobytes())

    def test_a_killed_peer_is_a_disconnect_without_a_timeout_and_may_return(self):
        self.pair([self.start(0, variables={"MULTIRAIL_PEER_TIMEOUT": "off"}), self.start(1)])
        transfer = self.shuffled("READ")
        self.near.run(transfer)
        self.far.child.kill()
        self.far.child.wait()
        with self.assertRaisesRegex(Failed, f"(?s)REMOTE_DISCONNECT.*pid {self.far.child.pid}. is gone"):
            self.near.run(transfer)
        # NIXL 1.4 has forgotten the agent by now, and 1.5 has not.
        with contextlib.suppress(Failed):
            self.near.call("remove_remote_agent", self.far.name)
        self.pair([self.near, self.start(1)])
        self.move_both_ways(64 << 10)

    def test_transfers_survive_a_cut_rail(self):
        if BED:
            self.pair()
            rail = ["rail"]
        elif os.geteuid() == 0:
            bed = f"multirail-nixl-{os.getpid()}"
            subprocess.run([RAILBED, "up", bed, "500mbit", "500mbit"], check=True)
            self.addCleanup(subprocess.run, [RAILBED, "down", bed], check=True)
            on_rails = {"MULTIRAIL_INTERFACES": "rail"}
            self.pair(
                [
                    self.start(side, None, on_rails, prefix=["ip", "netns", "exec", f"{bed}-{'ab'[side]}"])
                    for side in [0, 1]
                ]
            )
            rail = [RAILBED, bed]
        else:
            print("\n*** SKIPPED: NIXL under a cut rail. It needs root. ***\n", file=sys.stderr)
            self.skipTest("it needs root")
        self.move_both_ways(16 << 10)
        read = self.shuffled("READ", 16 << 10)
        self.far.fill(self.there, 6)
        self.addCleanup(subprocess.run, [rail[0], "mend", *rail[1:], "0"], check=True)
        self.near.post(read)
        subprocess.run([rail[0], "cut", *rail[1:], "0"], check=True)
        self.near.wait(read)
        self.check_landed(1, 6)
        self.move_both_ways(16 << 10)
        self.assertIn("is down", self.near.output() + self.far.output())

    def test_a_wrong_setting_is_named(self):
        with self.assertRaisesRegex(Failed, "multirail: starting the back end failed: .*MULTIRAIL_PROTOCOL"):
            self.start(0, variables={"MULTIRAIL_PROTOCOL": "pigeon"}).metadata()


class Gpus(Case):
    """The GPUs are stand-ins, whose memory the CPU faults on."""

    def gpu_pair(self, library="libcuda.so.1", interface=1, variables=None):
        agents = [self.start(side, variables=variables, gpu=str(STAND_INS / library)) for side in [0, 1]]
        self.pair(agents, medium="VRAM", interface=interface)

    def test_memory_is_staged_where_the_provider_cannot_reach_it(self):
        for library, interface in [("libcuda.so.1", 1), ("libamdhip64.so.6", 2)]:
            self.gpu_pair(library, interface)
            for page in [PAGE, SIZE]:
                self.move_both_ways(page)
            self.assertEqual([self.near.gpu_bytes_copied(), self.far.gpu_bytes_copied()], [4 * SIZE] * 2)

    def test_host_memory_meets_staged_memory(self):
        self.gpu_pair()
        self.here, self.media = self.near.allocate(SIZE, 1), ["DRAM", "VRAM"]
        self.move_both_ways()
        self.near.run(self.near.prepare("WRITE", self.far.name, [(self.here, self.there + 3, 5)], b"", self.media))
        self.assertEqual(self.far.contents(self.there)[3:8], self.near.contents(self.here)[:5])

    def test_memory_is_reached_directly_where_the_provider_can(self):
        library = str(STAND_INS / "strict/libfabric.so.1")
        self.gpu_pair(variables={"LD_PRELOAD": library, "MULTIRAIL_PROVIDER": "cxi"})
        self.move_both_ways(16 << 10)
        self.assertEqual([self.near.gpu_bytes_copied(), self.far.gpu_bytes_copied()], [0, 0])

    def test_a_copy_that_fails_is_an_error_that_names_it(self):
        self.gpu_pair(variables={"VENDOR_QUIRKS": "copy-fails"})
        with self.assertRaisesRegex(Failed, "CUDA cannot copy pages"):
            self.near.run(self.shuffled("WRITE"))
        with self.assertRaisesRegex(Failed, "the transfer broke off"):
            self.near.run(self.shuffled("READ"))
        self.await_output(self.far, "CUDA cannot copy pages")

    def test_host_memory_that_is_called_vram_is_refused(self):
        self.gpu_pair()
        with self.assertRaisesRegex(Failed, "is on no GPU"):
            self.near.call("register_memory", [(self.near.allocate(PAGE), PAGE, 0, "")], "VRAM")


class OtherLayout(Case):
    """For a release of NIXL that the back end does not know."""

    def test_it_is_refused_by_name_and_nothing_crashes(self):
        agent = self.start(0)
        with self.assertRaisesRegex(
            Failed, r"multirail: loading the back end failed: NIXL 0\.10\.1 .*; use NIXL 1\.0 to"
        ):
            agent.call("create_backend", "MULTIRAIL")
