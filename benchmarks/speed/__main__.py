"""Time the product beside its baselines, turn by turn in one run, and print the ratios.

    python -m benchmarks.speed                      every part; some need --data
    python -m benchmarks.speed step --device cuda   needs no Flower, weights or images

docs/speed.md says what each part measures.
"""

import argparse
import importlib
from pathlib import Path

PARTS = ("step", "runs", "cores", "deployment", "strategies", "scanning", "inputs")


def main() -> None:
    """Run the parts that are named, or all."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--data", type=Path, default=Path(), help="the directory that holds cifar40")
    parser.add_argument("--repeats", type=int, default=3, help="turns for each rival")
    parser.add_argument("--peer", metavar="COMMAND", help="runs: another tool's command for the quick work")
    parser.add_argument("--device", default="cpu", help="step: where to run")
    parser.add_argument("--precision", default="auto", help="step: with fp32 the baseline is fp32 too")
    parser.add_argument("--threads", type=int, default=1, help="step, strategies, inputs: CPU threads")
    parser.add_argument("--batch", type=int, default=16, help="step: real images; half as many are synthetic")
    parser.add_argument("--compile", action="store_true", help="step: put the backbone through torch.compile")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    for part in options.parts or PARTS:
        module = importlib.import_module(f"{__package__}.{part}")
        print(f"\n== {part}: {str(module.__doc__).splitlines()[0]}", flush=True)
        module.main(options)


if __name__ == "__main__":
    main()
