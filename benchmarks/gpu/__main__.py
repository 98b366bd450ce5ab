"""Both engines on a GPU: their answers for every family, their lane counts, and their speed.

Each part runs in a process of its own, so one that fails or hangs leaves the others alone. The
checks run side by side, and then the timings one after another.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import harness
from benchmarks.gpu import answers, timings

PARTS = answers.PARTS | timings.PARTS
_SECONDS = 460  # For the whole, of which the checks may take half.
_SMALL_SECONDS = 1500  # On a CPU, of any speed, the limit is only there to end a part that hangs.


def launch(name: str, small: bool, deadline: float) -> bool:
    """Run one part, print what it found, and say whether it passed."""
    command = [sys.executable, "-m", "benchmarks.gpu", "--here", name, *["--small"] * small]
    settings = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # They share the card.
    try:
        seconds = max(deadline - time.monotonic(), 0)
        done = subprocess.run(
            command, env=settings, capture_output=True, text=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        print(f"FAILED {name}: it ran out of time.\n", flush=True)
        return False
    failure = f"FAILED {name}:\n{done.stderr[-1500:]}\n" if done.returncode else ""
    print(done.stdout + failure, end="", flush=True)
    return not done.returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default all of: {', '.join(PARTS)}")
    parser.add_argument("--small", action="store_true", help="tiny sizes, for a CPU")
    parser.add_argument("--here", choices=PARTS, help="run just this part, in this process")
    options = parser.parse_args()
    if options.here:
        PARTS[options.here](options.small)
        return
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    began, chosen = time.monotonic(), options.parts or list(PARTS)
    seconds = _SMALL_SECONDS if options.small else _SECONDS
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    print(harness.machine(), "\n", flush=True)
    checks = [name for name in chosen if name in answers.PARTS]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 12)) as pool:
        passed = pool.map(lambda name: launch(name, options.small, began + seconds / 2), checks)
        results = dict(zip(checks, passed, strict=True))
    print()
    for name in filter(timings.PARTS.__contains__, chosen):
        results[name] = launch(name, options.small, began + seconds)
    failed = [name for name, is_passed in results.items() if not is_passed]
    print(f"{len(results) - len(failed)} of {len(results)} parts passed", end=" ")
    print(f"in {time.monotonic() - began:.0f} s.")
    sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
