"""Our optimizers against a well-tuned AdamW, on the demo's model and the source of Python's standard library.

Each is tuned on one seed, and measured on three others. The study takes over an hour on two cores. Each run is saved
as it ends, so start the same command again to go on after an interruption.
"""

import dataclasses
from pathlib import Path

from benchmarks import study
from benchmarks.learning.candidates import CANDIDATES, FLOAT32_TWINS
from benchmarks.learning.lab import Lab
from benchmarks.learning.measure import QUICK, Plan, measure, twin
from benchmarks.learning.report import draw, print_section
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
    candidates = CANDIDATES | {twin(name): own for name, own in FLOAT32_TWINS.items()}
    lab = Lab(candidates, corpus, study.destination(args, study.RESULTS / "learning_runs.json"), plan.held_out_rows)
    sections = measure(lab, plan)
    for section in sections:
        print_section(section)
    text = {"sha256": lab.text, "train_bytes": len(corpus.train), "held_out_bytes": len(corpus.held_out)}
    study.write_results(args, "learning", {"plan": dataclasses.asdict(plan), "text": text, "tasks": sections})
    study.write_picture(args, PICTURE, draw(sections))


if __name__ == "__main__":
    main()
