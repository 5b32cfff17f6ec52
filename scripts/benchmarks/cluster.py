"""How busy the slots of two nodes with two logical GPUs each stay, with trials that sleep for a second."""

import os
import sys
import tempfile
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from common import HERE, require_ok, sweep

_TRIALS = 160


def main() -> None:
    sys.path.append(str(HERE.parents[1] / "tests"))
    from clustering import loopback_cluster

    with loopback_cluster() as cluster, tempfile.TemporaryDirectory() as temporary:
        for name in "ab":
            cluster.tell("add", name, "A100")
        os.environ.update(cluster.env)
        spec = {"task": f"{HERE}/workloads.py:nap", "grid": {"repeat": list(range(_TRIALS))}}
        rows = require_ok(sweep(spec, Path(temporary, "naps"), "--address", cluster.address))
    slots = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["began"]):
        slots[row["slot"]].append((row["began"], row["ended"]))
    overlaps = sum(later[0] < earlier[1] for spans in slots.values() for earlier, later in pairwise(spans))
    # From when the last slot is warm until the first has nothing left to do.
    first, last = max(spans[0][0] for spans in slots.values()), min(spans[-1][1] for spans in slots.values())
    print(f"{len(slots)} slots, {overlaps} overlaps")
    for slot, spans in sorted(slots.items()):
        busy = sum(max(min(end, last) - max(start, first), 0) for start, end in spans)
        print(f"{slot}: {len(spans)} trials, asleep in a trial {busy / (last - first):.1%} of the time")


if __name__ == "__main__":
    main()
