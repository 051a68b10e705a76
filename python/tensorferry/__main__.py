"""Runs the `tensorferry` command, which is a program inside the package."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that
    os.execv(Path(__file__).with_name("bin") / "tensorferry", ["tensorferry", *sys.argv[1:]])


if __name__ == "__main__":
    main()
