"""Fine-tunes all the weights of a pretrained Llama, with a step that fits a memory limit."""

import argparse
import contextlib
import hashlib
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

import optaxext as ox
from examples.finetune import text, training
from examples.finetune.pretrained import DEFAULT_MODEL, Pretrained


def finetune(options: argparse.Namespace) -> None:
    contents, model = text.read(options.text), Pretrained(options.model)
    rows = text.cut(model.tokenize(contents), options.length, options.held_out)
    rate, batch = training.schedule(options.rate, options.steps), rows.batch(0, options.seed)
    trainer = training.prepare(model, batch, rate, options.memory_limit, options.clip)

    # Shapes are enough to plan, so a limit that is too small is refused before any weight is read.
    params = training.abstract_params(model)
    state = jax.eval_shape(trainer.tx.init, params)
    print(f"Planning a step of {options.length:,} tokens for {options.memory_limit}...", flush=True)
    trainer.step.lower(params, state, batch)
    print(ox.describe_step(trainer.step, params, state, batch), flush=True)
    trainer.evaluate.lower(params, batch).compile()
    training.release_freed_memory()

    settings = {name: getattr(options, name) for name in ("model", "length", "steps", "rate", "clip", "seed")}
    settings["text"] = hashlib.sha256(rows.train.tobytes()).hexdigest()
    run = {"step": 0, "params": params, "opt_state": state, "settings": settings}
    with contextlib.ExitStack() as stack:
        saver = None
        if options.checkpoints:
            saver = ox.checkpoint.Checkpointer(options.checkpoints, save_interval=options.save_every, max_checkpoints=2)
            stack.enter_context(saver)
        if saver and saver.steps():
            refuse_another_run(saver, settings, options.checkpoints)
            run = saver.restore(run)
            print(f"Resumed at step {run['step']}.")
        else:
            run["params"] = training.load_params(model)
            run["opt_state"] = trainer.tx.init(run["params"])
        training.release_freed_memory()
        print(f"Held-out loss: {trainer.held_out_loss(run['params'], rows.held_out):.4f}", flush=True)

        progress = tqdm(range(run["step"], options.steps), initial=run["step"], total=options.steps, unit="step")
        for index in progress:
            batch = rows.batch(index, options.seed)
            run["params"], run["opt_state"], loss = trainer.step(run["params"], run["opt_state"], batch)
            run["step"] = index + 1
            if not math.isfinite(loss):
                raise ValueError(f"The loss is {loss} at step {run['step']}. Start again with a lower --rate.")
            progress.set_postfix(loss=f"{loss:.3f}")
            if saver and saver.save(run["step"], run, force=run["step"] == options.steps):
                saver.wait()  # on a CPU, a step that ran beside the save would have to copy the weights
                training.release_freed_memory()
        print(f"Held-out loss after {run['step']} steps: {trainer.held_out_loss(run['params'], rows.held_out):.4f}")


def refuse_another_run(saver: ox.checkpoint.Checkpointer, given: dict[str, Any], folder: str) -> None:
    saved = saver.restore({"settings": given})["settings"]
    if changed := [f"--{name}" for name in given if saved[name] != given[name]]:
        raise ValueError(f"{folder} holds a run with another {' and '.join(changed)}. Pass a new --checkpoints folder.")


def positive(kind: type) -> Callable[[str], Any]:
    def number(written: str) -> Any:
        if not 0 < (value := kind(written)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, got {written}")
        return value

    return number


def parser() -> argparse.ArgumentParser:
    own = argparse.ArgumentParser(prog="python -m examples.finetune", description=__doc__)

    def option(name: str, default: Any, help: str, **more: Any) -> None:
        own.add_argument(name, default=default, help=help + " (default: %(default)s)" * (default is not None), **more)

    option("--model", DEFAULT_MODEL, "a Llama on the Hugging Face hub, or a folder")
    option("--text", None, "a text file to learn (default: Python's help topics)", type=Path, metavar="FILE")
    option("--memory-limit", "1GiB", 'what a step may use, weights included: a size, or "device"', metavar="SIZE")
    option("--length", 2048, "tokens a step", type=positive(int))
    option("--steps", 20, "of the whole run", type=positive(int))
    option("--rate", 2e-4, "the peak learning rate", type=positive(float))
    option("--clip", "global", "a norm of 1, or clip_by_history, which is faster", choices=["global", "history"])
    option("--held-out", 2, "rows of the text to evaluate on", type=positive(int), metavar="ROWS")
    option("--seed", 0, "of the rows' order", type=int)
    option("--checkpoints", None, "save here, and resume from here (default: nothing is saved)", metavar="DIR")
    option("--save-every", 5, "steps between saves", type=positive(int), metavar="STEPS")
    return own


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    try:
        finetune(options)
    except (ValueError, OSError) as error:
        print(f"error: {error}".replace("memory_limit", "--memory-limit"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
