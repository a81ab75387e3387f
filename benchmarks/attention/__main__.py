"""Times a step with fused attention beside its peers, in one process.

peers: SmolLM2-135M at 2,048 tokens, beside an expert's Optax and PyTorch. It needs the `peers` extra.
packed: the same shapes at 8,192 tokens, as one document and packed from documents of 512.
lengths: a small model at many lengths, with and without `fuse_attention`, in time and in time to compile.
"""

import sys

from benchmarks.attention import lengths, packed
from benchmarks.common import study


def _peers(is_quick: bool) -> study.Measured:
    from benchmarks.attention import peers  # it loads PyTorch

    return peers.measure(is_quick)


PARTS = {"peers": _peers, "packed": packed.measure, "lengths": lengths.measure}


def main() -> int:
    parser = study.study_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    args, missed = parser.parse_args(), False
    for name in args.only:
        figures, met = PARTS[name](args.quick)
        columns = list(next(iter(figures.values())))
        study.print_table([name, *columns], [[row, *map(str, own.values())] for row, own in figures.items()])
        study.print_verdicts(met)
        study.write_results(args, f"attention_{name}", {"figures": figures, "targets": met})
        missed |= not all(met.values())
    return int(missed and not args.quick)


if __name__ == "__main__":
    sys.exit(main())
