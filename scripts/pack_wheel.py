#!/usr/bin/env python3
"""Packs a finished build as a wheel, and prints its path. `make wheel` runs this; see docs/install.md."""

import argparse
import base64
import hashlib
import os
import platform
import re
import stat
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent
BACKEND = "libplugin_MULTIRAIL.so"
# NIXL searches only one directory. With a copy in that of its wheels, it finds this back end and its own.
NIXL_WHEELS = ["nixl_cu12", "nixl_cu13"]

# What PEP 599 lets a manylinux_2_17 wheel take from the host, as far as multirail has a use for it.
NEWEST_SYMBOLS = {"GLIBC": (2, 17), "GLIBCXX": (3, 4, 19), "CXXABI": (1, 3, 7), "GCC": (4, 8, 0)}
HOST_LIBRARIES = re.compile(r"(ld-linux-[\w-]+|lib(c|dl|m|pthread|rt|util|gcc_s|stdc\+\+))\.so\.\d")

METADATA = """\
Metadata-Version: 2.1
Name: multirail
Version: {version}
Summary: An NCCL net plugin and NIXL back end that use all of a host's NICs at once
License: Apache-2.0
Requires-External: libfabric (>=1.17)
Description-Content-Type: text/markdown

{readme}"""


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    try:
        return subprocess.check_output(words, text=True, env={**os.environ, "LC_ALL": "C"})
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"pack_wheel: cannot run {words[0]}: {error}")


def obstacles_to_manylinux(binary: Path) -> list[str]:
    """Says what the file needs that a manylinux_2_17 host may lack."""
    headers = output_of("objdump", "--private-headers", binary)
    needs = [name for name in re.findall(r"NEEDED +(\S+)", headers) if not HOST_LIBRARIES.fullmatch(name)]
    needs += [f"the directory {path}" for path in re.findall(r"R(?:UN)?PATH +(.+)", headers)]
    for name in re.findall(r"^ +0x\S+ 0x\S+ \d+ (\S+)$", headers.partition("Version References:")[2], re.MULTILINE):
        numbered = re.fullmatch(r"([A-Z]+)_([\d.]+)", name)
        if not numbered or tuple(map(int, numbered[2].split("."))) > NEWEST_SYMBOLS.get(numbered[1], ()):
            needs.append(name)
    return [f"{binary.name} needs {', '.join(needs)}"] if needs else []


def without_debug_information(binary: Path) -> bytes:
    """The symbols stay, so that a backtrace still names its functions."""
    with tempfile.TemporaryDirectory() as folder:
        stripped = Path(folder, binary.name)
        output_of("strip", "--strip-debug", "-o", stripped, binary)
        return stripped.read_bytes()


def record_line(name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(content)}\n"


def write_archive(path: Path, files: dict[str, bytes]) -> None:
    """Every entry has the same date, so the same files give the same wheel."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".new")
    with zipfile.ZipFile(unfinished, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFREG | (0o755 if "/scripts/" in name else 0o644)) << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    unfinished.replace(path)


def pack(built: Path, destination: Path, must_be_manylinux: bool) -> Path:
    binaries = [built / "multirail", built / "libnccl_net_multirail.so", built / "nixl" / BACKEND]
    for binary in binaries:
        if not binary.is_file():
            sys.exit(f"pack_wheel: {binary} has not been built; run `make wheel` without BUILD=no")
    command, plugin, backend = map(without_debug_information, binaries)
    # The build for Neuron has the same file name, and tables that would crash NCCL.
    if b"ncclNetPlugin_v12" not in plugin:
        sys.exit(f"pack_wheel: {binaries[1]} was built for Neuron; run `make wheel` without BUILD=no")

    obstacles = [obstacle for binary in binaries for obstacle in obstacles_to_manylinux(binary)]
    if obstacles and must_be_manylinux:
        sys.exit(f"pack_wheel: this build does not fit manylinux_2_17: {'; '.join(obstacles)}")
    # The second name is the one that pip knew before 20.3.
    systems = ["linux"] if obstacles else ["manylinux_2_17", "manylinux2014"]
    platforms = [f"{system}_{platform.machine()}" for system in systems]

    # Cargo's 1.0.0-rc.1 is Python's 1.0.0rc.1.
    version = output_of(binaries[0].resolve(), "--version").split()[1].replace("-", "")
    data, info = f"multirail-{version}.data", f"multirail-{version}.dist-info"
    readme = (SOURCE / "README.md").read_text(encoding="utf-8")
    tags = "".join(f"Tag: py3-none-{name}\n" for name in platforms)
    files = {
        f"{data}/scripts/multirail": command,
        f"{data}/data/lib/multirail/libnccl-net-multirail.so": plugin,
        f"{data}/data/lib/multirail/nixl/{BACKEND}": backend,
        **{f".{wheel}.mesonpy.libs/plugins/{BACKEND}": backend for wheel in NIXL_WHEELS},
        f"{info}/LICENSE": (SOURCE / "LICENSE").read_bytes(),
        f"{info}/METADATA": METADATA.format(version=version, readme=readme).encode(),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: multirail\nRoot-Is-Purelib: false\n{tags}".encode(),
    }
    record = "".join(record_line(name, content) for name, content in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    path = destination / f"multirail-{version}-py3-none-{'.'.join(platforms)}.whl"
    write_archive(path, files)
    # So that `pip install target/wheels/*.whl` names one file.
    for older in set(destination.glob("multirail-*.whl")) - {path}:
        older.unlink()
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("built", type=Path, help="cargo's output, such as target/release")
    parser.add_argument("destination", type=Path, help="the directory for the wheel, which replaces any older one")
    parser.add_argument("--manylinux", action="store_true", help="fail unless the files fit manylinux_2_17")
    arguments = parser.parse_args()
    print(pack(arguments.built, arguments.destination, arguments.manylinux))


if __name__ == "__main__":
    main()
