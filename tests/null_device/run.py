"""Run a command with placeholder CANN libraries, so that the real torch_npu works without a card.

    .venv-npu/bin/python tests/null_device/run.py [--values] -- .venv-npu/bin/python my_script.py

Use the interpreter of the environment that has torch_npu. The placeholders are generated from
that wheel and built with the system's C compiler on first use.
"""

import argparse
import hashlib
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCES = [HERE / "device.c", HERE / "device.h", HERE / "run.py"]
# Every CANN library that torch_npu links or opens is a link to one placeholder.
LIBRARIES = [
    "ascendcl",
    "acl_op_compiler",
    "acl_tdt_channel",
    "ge_runner",
    "graph",
    "hccl",
    "nnopbase",
    "opapi",
]


def find_torch_npu() -> Path:
    spec = importlib.util.find_spec("torch_npu")
    if spec is None or spec.origin is None:
        sys.exit(f"torch_npu is not installed for {sys.executable}")
    return Path(spec.origin).parent


def cann_symbols(package: Path) -> set[str]:
    """The names that the wheel imports from CANN, or holds as strings to look up later."""
    main = package / "lib/libtorch_npu.so"
    linked = [main, package / "lib/libtensorpipe.so", *package.glob("_C.*.so")]
    undefined = subprocess.check_output(["nm", "-D", "--undefined-only", *linked], text=True)
    names = set(re.findall(r" U ((?:acl|Hccl|Msprof|rt[A-Z])\w+)$", undefined, re.MULTILINE))
    binary = main.read_bytes()
    for pattern in (rb"acl(?:nn|rt|mdl|op|sys)?[A-Z][A-Za-z0-9]+(?=\0)", rb"Hccl[A-Z][A-Za-z]+(?=\0)"):
        names |= {name.decode() for name in re.findall(pattern, binary)}
    operators = {re.sub(r"Get(Max)?WorkspaceSize$", "", n) for n in names if n.startswith("aclnn")}
    return names | operators | {name + "GetWorkspaceSize" for name in operators}


def build(package: Path, folder: Path) -> None:
    by_hand = set(re.findall(r"^\w[^(=]*?\b((?:acl|Hccl)\w+)\(", SOURCES[0].read_text(), re.MULTILINE))
    stubs = [
        f"{'PLAN' if name.endswith('WorkspaceSize') else 'STUB'}({name})"
        for name in sorted(cann_symbols(package) - by_hand)
    ]
    for name in ("lib64", "opp", "runtime", "compiler"):
        (folder / name).mkdir()
    (folder / "stubs.c").write_text("\n".join(['#include "device.h"', *stubs, ""]))
    compiler = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-pthread", "-Wall", f"-I{HERE}"]
    output = folder / "lib64/libnull_device.so"
    subprocess.run([*compiler, SOURCES[0], folder / "stubs.c", "-o", output], check=True)
    for name in LIBRARIES:
        (folder / f"lib64/lib{name}.so").symlink_to(output.name)


def ensure_built(cache: Path) -> Path:
    """Build once for each wheel and each version of these sources. Safe to call concurrently."""
    package = find_torch_npu()
    inputs = b"".join(path.read_bytes() for path in [*SOURCES, package / "version.py"])
    home = cache / hashlib.sha256(inputs).hexdigest()[:16]
    if not home.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            staged = Path(scratch, "home")
            staged.mkdir()
            build(package, staged)
            try:
                staged.rename(home)
            except OSError:
                if not home.exists():
                    raise
    return home


def environment(home: Path, values: bool) -> dict[str, str]:
    env = dict(os.environ, ASCEND_HOME_PATH=str(home), ASCEND_OPP_PATH=str(home / "opp"))
    modules = [HERE, HERE.parents[1], *([HERE / "startup"] if values else [])]
    for name, first in (("LD_LIBRARY_PATH", [home / "lib64"]), ("PYTHONPATH", modules)):
        env[name] = os.pathsep.join(filter(None, [*map(str, first), env.get(name)]))
    return env


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "npu-null-device"
    parser.add_argument("--build-dir", type=Path, default=cache, help="default: %(default)s")
    parser.add_argument("--values", action="store_true", help="compute real values, in subprocesses too")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    if args.values and os.environ.get("NULL_NPU_ZEROS", "0") != "0":
        parser.error("NULL_NPU_ZEROS would hide the values that --values computes; unset it")
    env = environment(ensure_built(args.build_dir.resolve()), args.values)
    try:
        os.execvpe(args.command[0], args.command, env)
    except FileNotFoundError:
        sys.exit(f"command not found: {args.command[0]}")


if __name__ == "__main__":
    main()
