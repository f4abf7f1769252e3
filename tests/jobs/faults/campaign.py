"""Runs many seeded faults on real processes: python -m tests.jobs.faults.campaign [--cases 300]."""

import argparse
import shutil
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tests.jobs.faults.cases import Case
from tests.jobs.faults.faults import FAULTS
from tests.jobs.faults.jobs import launcher


def run_case(launch, seed):
    folder = Path(tempfile.mkdtemp(prefix=f"greentrain-fault-{seed}-"))
    case = Case(folder, launch, seed)
    try:
        case.check()
    except Exception:
        print(f"Seed {seed}: {case}, kept in {folder}\n{traceback.format_exc(-1)}", flush=True)
        return case.fault, False, case.was_capped
    shutil.rmtree(folder)
    return case.fault, True, case.was_capped


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, nargs="+", help="run just these again")
    parser.add_argument("--at-once", type=int, default=4)
    args = parser.parse_args()
    seeds = args.seeds or range(args.first_seed, args.first_seed + args.cases)
    with launcher() as launch, ThreadPoolExecutor(args.at_once) as pool:
        results = list(pool.map(partial(run_case, launch), seeds))
    print(f"{'':20}{'cases':>6}{'held':>6}  struck while capped")
    for name in (*FAULTS, "all"):
        if own := [result for result in results if name in (result[0], "all")]:
            _, held, capped = zip(*own, strict=True)
            print(f"{name:20}{len(own):6}{sum(held):6}{sum(capped):6}")
    return not all(held for _, held, _ in results)


if __name__ == "__main__":
    sys.exit(main())
