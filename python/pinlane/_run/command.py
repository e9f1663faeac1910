"""`pinlane run`: sets the environment, and then becomes the user's program."""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig

from . import environment

_SWITCHES = ("--prefetch-epochs", "--no-report", "--help", "-h")
_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmg", 1):
    _UNITS |= {_letter: 1024**_power, f"{_letter}ib": 1024**_power, f"{_letter}b": 1000**_power}


def _size(text: str) -> int:
    match = re.fullmatch(r"0*([1-9]\d*)([a-z]*)", text.lower())
    if not match or match[2] not in _UNITS:
        raise argparse.ArgumentTypeError(
            "expected a number of bytes, or one with a unit: 512M, 2GB"
        )
    return int(match[1]) * _UNITS[match[2]]


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|(cuda|xpu|mps)(:\d+)?", text):
        raise argparse.ArgumentTypeError("expected cpu, or cuda, xpu or mps with an optional :N")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "pinlane run",
        usage="%(prog)s [OPTION...] (SCRIPT | -m MODULE | COMMAND) [ARGUMENT...]",
        description="Run an unchanged program with every torch DataLoader on pinlane.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--on-worker-death", choices=["raise", "respawn"], help="respawn replaces a dead worker")
    add("--seeding", choices=["worker", "batch"], help="batch seeds each batch, not each worker")
    add(
        "--prefetch-epochs",
        action="store_true",
        help="start each epoch early; needs --seeding batch",
    )
    add("--device", type=_device, help="upload every loader's batches to this device")
    add("--memory-limit", type=_size, metavar="SIZE", help="the most shared memory for a loader")
    add("--backing", choices=["auto", "shm", "memfd"], help="what shared memory is made of")
    add(
        "--no-report", dest="report", action="store_false", default=True, help="say nothing at exit"
    )
    return parser


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Our options, and the program with its own. argparse would take some of the program's."""
    at = 0
    while at < len(arguments) and arguments[at].startswith(("--", "-h")):
        if arguments[at] == "--":
            return arguments[:at], arguments[at + 1 :]
        has_value = arguments[at] not in _SWITCHES and "=" not in arguments[at]
        at += 1 + has_value
    return arguments[:at], arguments[at:]


def _command(program: list[str]) -> list[str] | None:
    first = program[0]
    if first.startswith("-") or first.endswith(".py"):
        return [sys.executable, *program]
    # The environment that has pinlane need not be the active one.
    found = shutil.which(first) or shutil.which(first, path=sysconfig.get_path("scripts"))
    if found:
        return [found, *program[1:]]
    return [sys.executable, *program] if os.path.exists(first) else None


def run(arguments: list[str]) -> int:
    parser = _parser()
    ours, program = _split(arguments)
    options = vars(parser.parse_args(ours))
    if not program:
        parser.error("give the script, module or command to run")
    if "prefetch_epochs" in options and options.get("seeding") != "batch":
        parser.error("--prefetch-epochs needs --seeding batch")
    if (command := _command(program)) is None:
        print(f"error: there is no script or command called {program[0]}", file=sys.stderr)
        return 127
    environment.enable(options)
    try:
        return _become(command)
    except OSError as error:
        print(f"error: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 126


def _become(command: list[str]) -> int:
    if sys.platform == "win32":
        # Windows has no exec. Its console gives Ctrl-C to the child as well, which decides.
        signal.signal(signal.SIGINT, lambda number, frame: None)
        return subprocess.call(command)
    # Python ignores these two, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(command[0], command)
