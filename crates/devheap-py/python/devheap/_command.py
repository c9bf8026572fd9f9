"""The `devheap` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Python's own handler would only run once the command had ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command(["devheap", *sys.argv[1:]])
