"""Adaptive windows against the curve of tuned fixed ones, at equal data, on the model and text of the learning study.

Each run is saved as it ends, so start the same command again to go on after an interruption.
`python -m benchmarks.accumulation_study.slow_link` then times the same windows where a step costs an exchange.
"""

import dataclasses
from pathlib import Path

from benchmarks.accumulation_study.candidates import CANDIDATES
from benchmarks.accumulation_study.measure import QUICK, Plan, measure_case, verdicts
from benchmarks.accumulation_study.report import draw, print_case
from benchmarks.common import study
from benchmarks.learning.lab import Lab
from benchmarks.learning.text import load_text

PICTURE = Path(__file__).parents[2] / "docs" / "images" / "accumulation.png"


def main(arguments: list[str] | None = None) -> None:
    args = study.study_parser(__doc__).parse_args(arguments)
    plan, journal = QUICK if args.quick else Plan(), study.journal_path(args, "accumulation")
    lab = Lab(CANDIDATES, load_text(), journal, plan.held_out_rows)
    cases = [measure_case(lab, plan, optimizer, task) for optimizer in plan.optimizers for task in plan.tasks]
    for case in cases:
        print_case(case)
    study.print_verdicts(met := verdicts(cases))
    study.write_results(args, "accumulation_study", {"plan": dataclasses.asdict(plan), "cases": cases, "targets": met})
    study.write_picture(args, PICTURE, draw(cases))


if __name__ == "__main__":
    main()
