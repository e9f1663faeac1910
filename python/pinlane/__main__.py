"""The `pinlane` command."""

import signal
import sys

from . import _native


def main() -> int:
    # The command runs in Rust, where Python's handler would never get its turn.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # -P keeps a directory called pinlane in the current one from hiding the package.
    return _native.run_command(["pinlane", *sys.argv[1:]], [sys.executable, "-P", "-m", "pinlane"])


if __name__ == "__main__":
    sys.exit(main())
