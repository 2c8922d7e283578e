"""`python -m tests.real_size OUT.json` writes every plan in full, so that two commits can be compared with diff."""

import argparse
import json
import sys

from tests.real_size.layers import LAYERS
from tests.real_size.runs import RUNS, plans

_INCIDENTAL = ("source", "node")  # a path of this machine, and a name that any change to the graph shifts


def _comparable(plan):
    rows = [{key: held for key, held in row.items() if key not in _INCIDENTAL} for row in plan["matmuls"]]
    return {**plan, "matmuls": rows}


def main(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.real_size", description=__doc__)
    parser.add_argument("out", type=argparse.FileType("w"), metavar="OUT.json")
    parser.add_argument("--layer", action="append", choices=LAYERS, help="only this layer; may be repeated")
    parser.add_argument("--run", action="append", choices=RUNS, help="only this run; may be repeated")
    chosen = parser.parse_args(arguments)
    dump = {
        f"{layer} {run} {setting}": _comparable(plan)
        for layer in chosen.layer or LAYERS
        for run in chosen.run or RUNS
        for setting, plan in plans(layer, run).items()
    }
    with chosen.out as out:
        print(json.dumps(dump, indent=1), file=out)


if __name__ == "__main__":
    main(sys.argv[1:])
