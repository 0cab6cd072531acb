"""The `tnet-engine` command, which is also `python -m tnet_engine`."""

import os
import signal
import sys

from tnet_engine import _native


def main() -> int:
    """Runs the command line in `sys.argv`, and returns the exit status."""
    # Python's handler would defer SIGINT until the command returns.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    arguments = ["tnet-engine", *sys.argv[1:]]
    # torchrun sets this variable in each rank.
    if arguments[1:2] == ["train"] and "TORCHELASTIC_RUN_ID" in os.environ:
        from tnet_engine.distributed import run_rank

        return run_rank(arguments)
    return _native.run_command(arguments)


if __name__ == "__main__":
    sys.exit(main())
