"""Our optimizers against a well-tuned AdamW, on the demo's model and the source of Python's standard library.

Each is tuned on one seed, and measured on three others. The study takes about ten minutes on an H100, and hours on a
few CPU cores. Each run is saved as it ends, so start the same command again to go on after an interruption.
"""

import contextlib
import dataclasses
from pathlib import Path

from benchmarks.common import study
from benchmarks.learning.candidates import CANDIDATES, VARIANTS
from benchmarks.learning.measure import QUICK, Plan, measure
from benchmarks.learning.report import draw, print_section
from benchmarks.learning.sweep import Sweep
from benchmarks.learning.text import load_text

PICTURE = Path(__file__).parents[2] / "docs" / "images" / "optimizers.png"


def main(arguments: list[str] | None = None) -> None:
    parser = study.study_parser(__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="train on this file, of at least 4 MB")
    args = parser.parse_args(arguments)
    try:
        corpus = load_text(args.text)
    except ValueError as error:
        parser.error(str(error))
    plan = QUICK if args.quick else Plan()
    journal = study.journal_path(args, "learning")
    widths, sections = {case.task: case.side_by_side for case in plan.cases}, []
    with contextlib.closing(Sweep(CANDIDATES | VARIANTS, widths, corpus, journal, plan.held_out_rows)) as sweep:
        text = {"sha256": sweep.text, "train_bytes": len(corpus.train), "held_out_bytes": len(corpus.held_out)}
        for section in measure(sweep, plan):
            sections.append(section)
            study.write_results(args, "learning", {"plan": dataclasses.asdict(plan), "text": text, "tasks": sections})
            print_section(section)
    study.write_picture(args, PICTURE, draw(sections))


if __name__ == "__main__":
    main()
