"""A NIXL agent in a process of its own, for the tests and the benchmark to command. It calls NIXL as vLLM does."""

import ctypes
import os
import socket
import subprocess
import sys
import tempfile
import time
import types
from multiprocessing.connection import Connection

import numpy as np

# Only a hang takes this long, even under emulation.
PATIENCE = 240


class Agent:
    def __init__(self, name, backend, gpu, has_thread):
        # Releases before 1.4 import PyTorch, and use it only to recognise tensors.
        sys.modules.setdefault("torch", types.SimpleNamespace(Tensor=type("Tensor", (), {})))
        self.gpu = gpu and ctypes.CDLL(gpu, ctypes.RTLD_GLOBAL)
        from nixl_cu12._api import nixl_agent, nixl_agent_config

        self.nixl = nixl_agent(name, nixl_agent_config(enable_prog_thread=has_thread, backends=[backend]))
        self.memory, self.registrations, self.transfers, self.notices = {}, {}, [], []

    def metadata(self):
        return self.nixl.get_agent_metadata()

    def call(self, method, *arguments):
        return getattr(self.nixl, method)(*arguments)

    def exit_as_c_does(self):
        ctypes.CDLL(None).exit(0)

    def allocate(self, size, seed=None, medium="DRAM", interface=1):
        """Registers memory, and gives its address."""
        if medium == "DRAM":
            view = np.ones(size, np.uint8)
            start = view.ctypes.data
        else:
            self.gpu.gpu_alloc.restype = self.gpu.gpu_view.restype = ctypes.c_void_p
            start = self.gpu.gpu_alloc(ctypes.c_size_t(size), interface)
            view = np.ctypeslib.as_array(
                (ctypes.c_uint8 * size).from_address(self.gpu.gpu_view(ctypes.c_void_p(start)))
            )
        self.memory[start] = view
        if seed is not None:
            self.fill(start, seed)
        self.registrations[start] = self.nixl.register_memory([(start, size, 0, "")], medium)
        return start

    def deregister(self, start):
        self.nixl.deregister_memory(self.registrations.pop(start))

    def fill(self, start, seed):
        self.memory[start][:] = pattern(seed, len(self.memory[start]))

    def contents(self, start):
        return self.memory[start].tobytes()

    def gpu_bytes_copied(self):
        return self.gpu.gpu_bytes_copied()

    def prepare(self, operation, peer, pages, notice=b"", media=("DRAM", "DRAM")):
        """Each page is a local address, a remote one and a length. Gives the transfer's number."""
        lists = [
            self.nixl.prep_xfer_dlist(owner, [(page[side], page[2], 0) for page in pages], media[side])
            for side, owner in enumerate(["NIXL_INIT_AGENT", peer])
        ]
        every = list(range(len(pages)))
        self.transfers.append(self.nixl.make_prepped_xfer(operation, lists[0], every, lists[1], every, notice))
        return len(self.transfers) - 1

    def post(self, transfer):
        self.nixl.transfer(self.transfers[transfer])

    def state(self, transfer):
        return self.nixl.check_xfer_state(self.transfers[transfer])

    def wait(self, transfer):
        deadline = time.monotonic() + PATIENCE
        while (state := self.state(transfer)) == "PROC":
            assert time.monotonic() < deadline, "a transfer hung"
            os.sched_yield()
        assert state == "DONE", state

    def release(self, transfer):
        self.nixl.release_xfer_handle(self.transfers[transfer])

    def run(self, transfer, count=1):
        """Posts it and waits for it, so many times. Gives the seconds that each took."""
        start = time.monotonic()
        for _ in range(count):
            self.post(transfer)
            self.wait(transfer)
        return (time.monotonic() - start) / count

    def overtake(self, large, small):
        """Gives the seconds that one transfer takes when it is posted just after another."""
        self.post(large)
        seconds = self.run(small)
        self.wait(large)
        return seconds

    def await_notices(self, count):
        """Gives the next so many, each with its sender."""
        deadline = time.monotonic() + PATIENCE
        while True:
            self.notices += [(sender, text) for sender, texts in self.nixl.get_new_notifs().items() for text in texts]
            if len(self.notices) >= count:
                taken, self.notices = self.notices, []
                return taken
            assert time.monotonic() < deadline, "a notice never came"
            time.sleep(0.001)


def pattern(seed, size):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)


class Failed(Exception):
    """The type and text of what an agent's method raised."""


class Process:
    """Has the methods of an Agent. Between calls, the agent's program does nothing at all."""

    def __init__(self, name, backend="MULTIRAIL", gpu=None, prefix=(), variables=None, has_thread=True):
        self.name, self.log = name, tempfile.TemporaryFile("a+")
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*prefix, sys.executable, "-B", __file__, str(theirs.fileno())]
            environment = os.environ | {"NIXL_LOG_LEVEL": "WARN"} | (variables or {})
            self.child = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], env=environment, stdout=self.log, stderr=self.log
            )
        self.connection = Connection(ours.detach())
        self.connection.send((name, backend, gpu, has_thread))

    def __getattr__(self, method):
        def call(*arguments, **named):
            self.connection.send((method, arguments, named))
            assert self.connection.poll(PATIENCE + 10), f"{method} hung:\n{self.output()}"
            try:
                succeeded, value = self.connection.recv()
            except (EOFError, ConnectionError):
                raise AssertionError(f"{self.name} ended with {self.child.wait()}:\n{self.output()}") from None
            if not succeeded:
                raise Failed(f"{value}\n{self.output()}")
            return value

        return call

    def meet(self, other):
        self.call("add_remote_agent", other.metadata())

    def output(self):
        self.log.seek(0)
        return self.log.read()

    def close(self):
        """Lets it exit as a Python program does, and gives its status."""
        self.connection.close()
        try:
            return self.child.wait(PATIENCE)
        finally:
            self.child.kill()


def serve(connection):
    agent = failure = None
    try:
        agent = Agent(*connection.recv())
    except Exception as error:
        failure = error
    while True:
        try:
            method, arguments, named = connection.recv()
        except EOFError:
            return
        try:
            if failure:
                raise failure
            answer = True, getattr(agent, method)(*arguments, **named)
        except Exception as error:
            answer = False, f"{type(error).__name__}: {error}"
        connection.send(answer)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
