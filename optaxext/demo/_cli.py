"""The command line. Arguments, the text and the config are checked before Flax loads, so mistakes show at once."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

import optaxext as ox
from optaxext.demo._resume import recorded_config
from optaxext.demo._terminal import complain
from optaxext.demo.data import load_corpus

_DEFAULT_CONFIG = Path(__file__).with_name("default.yaml")
_STARTERS = Path(__file__).with_name("configs")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain(f"error: {message} (see --help)")
        sys.exit(2)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the demo, and returns its exit status."""
    args = _parse(argv)
    try:
        corpus = load_corpus(args.data)
        config, fit = _choose_config(args)
        _require_nnx()

        from optaxext.demo._run import run

        return run(corpus, config, steps=args.steps, seed=args.seed, folder=args.checkpoint, as_json=args.json, fit=fit)
    except BrokenPipeError:
        # The reader, `head` say, has seen enough. Python would report the pipe again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError) as error:
        complain(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        complain("Interrupted.")
        return 130


def _require_nnx() -> None:
    try:
        import_module("flax.nnx")
    except ImportError as error:
        raise ValueError(
            f"The demo needs Flax's NNX, which does not import with Flax {version('flax')} and JAX {version('jax')} "
            f'({error}). Upgrade Flax, or install optaxext with its "demo" extra, which picks a JAX that fits.'
        ) from error


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="python -m optaxext.demo", description="Trains a small byte-level Transformer on text.", allow_abbrev=False
    )
    add: Callable[..., Any] = parser.add_argument
    add("bare", nargs="*", type=_override, metavar="KEY=VALUE", help="override the config, as in learning_rate=3e-2")
    add("--data", type=_path, metavar="FILE", help="the text to learn (default: Python's help topics)")
    add("--steps", type=_whole(1), default=2000, metavar="N", help="micro-batches to train on (default: %(default)s)")
    add("--seed", type=_whole(0), default=0, metavar="N", help="of the weights, batches and sample (default: 0)")
    add("--config", type=_path, metavar="FILE", help=f"a YAML, TOML or JSON file, or one of: {', '.join(_starters())}")
    add("--set", action="append", type=_override, default=[], metavar="KEY=VALUE", help="the same as a bare KEY=VALUE")
    add("--checkpoint", type=_path, metavar="DIR", help="save here, and resume from here")
    add("--json", action="store_true", help="end with the results as one line of JSON")
    args = parser.parse_intermixed_args(argv)
    # argparse keeps the two forms apart, but the later override must win whichever form it has.
    given = {*args.bare, *args.set}
    words = (word.removeprefix("--set=") for word in (sys.argv[1:] if argv is None else argv))
    args.overrides = [word for word in words if word in given]
    return args


def _whole(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) <= 10 and least <= int(text) < 2**31):
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} to {2**31 - 1}, got {text!r}")
        return int(text)

    return parse


def _path(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("is empty; pass a path")
    return os.path.expanduser(text)


def _override(text: str) -> str:
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"{text!r} is no override, such as learning_rate=3e-2. Text goes after --data")
    return text


def _starters() -> dict[str, Path]:
    files = [path for path in sorted(_STARTERS.glob("*")) if path.suffix in (".yaml", ".toml", ".json")]
    return {path.stem: path for path in [_DEFAULT_CONFIG, *files]}


def _choose_config(args: argparse.Namespace) -> tuple[dict[str, Any], bool]:
    """Loads the config, and says whether its schedule should be made as long as the run.

    Without --config, a run that is resumed keeps the config that it began with, even if the default has changed.
    """
    path = _DEFAULT_CONFIG if args.config is None else _find_config(args.config)
    fit = path == _DEFAULT_CONFIG and not any("total_steps" in override for override in args.overrides)
    if args.config is None and args.checkpoint is not None:
        recorded = recorded_config(args.checkpoint, args.overrides)
        if recorded is not None:
            return recorded, fit
    return ox.config.load(path, args.overrides), fit


def _find_config(name: str) -> Path:
    """Finds a file of the user's, or else the starter config of that name."""
    if os.path.isfile(name):
        return Path(name)
    for stem, path in _starters().items():
        if name.lower() in (stem, path.name):
            return path
    problem = "is not a file" if os.path.exists(name) else "does not exist"
    raise ValueError(f"The config {name!r} {problem}. Pass a file, or one of: {', '.join(_starters())}.")
