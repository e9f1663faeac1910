"""The `pinlane` command."""

import signal
import sys

from . import _native

# Without the empty path, a directory called pinlane in the current one cannot hide the package.
_OWN_PROGRAM = (
    "import sys; sys.path = [it for it in sys.path if it]; "
    "from pinlane.__main__ import main; sys.exit(main())"
)


def main() -> int:
    if sys.argv[1:2] == ["run"]:
        from ._run.command import run

        return run(sys.argv[2:])
    # The command runs in Rust, where Python's handler would never get its turn.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command(["pinlane", *sys.argv[1:]], [sys.executable, "-c", _OWN_PROGRAM])


if __name__ == "__main__":
    sys.exit(main())
