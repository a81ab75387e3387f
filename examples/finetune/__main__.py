"""The run: plan the step, load or resume, train, and write the model."""

import argparse
import contextlib
import hashlib
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import optaxext as ox
from examples.finetune import data, generate, lora, training
from examples.finetune.chat import Chat
from examples.finetune.options import parse
from examples.finetune.pretrained import Pretrained


def finetune(options: argparse.Namespace, saver: ox.checkpoint.Checkpointer | None) -> None:
    model = Pretrained(options.model)
    chat = Chat(model)
    batches = data.load(options.text, chat, options.length, options.held_out, options.batches)
    settings = settings_of(options, batches)
    resumes = saver is not None and bool(saver.steps())
    if resumes:
        refuse_another_run(saver, settings, options.checkpoints)
    if options.output:
        make_empty_folder(options.output)

    rate = training.schedule(options.rate, options.steps)
    trainer = training.Trainer(model, batches.train[0], rate, options.memory_limit, options.clip, options.lora)
    for (rows, width), batch in {batch.tokens.shape: batch for batch in batches.train}.items():
        print(f"Planning a step of {rows} x {width - 1:,} tokens for {options.memory_limit}...", flush=True)
        print(trainer.plan(batch), flush=True)
    training.release_freed_memory()

    base = trainer.load_base()
    run = {"step": 0, "params": trainer.trained_shapes, "opt_state": trainer.state_shapes}
    if resumes:
        run = saver.restore(run)
        print(f"Resumed at step {run['step']}.")
    else:
        run["params"] = trainer.init_trained(options.seed)
        run["opt_state"] = trainer.tx.init(run["params"])

    def show_model() -> None:
        training.release_freed_memory()
        if options.prompt is not None:
            params = lora.attach(run["params"], base)
            answer = generate.answer(params, model.config, chat, options.prompt, options.answer_length)
            print(f"Answer after {run['step']} steps: {answer}")
        loss, accuracy = trainer.evaluate(run["params"], base, batches.held_out)
        print(f"Held-out loss after {run['step']} steps: {loss:.4f}, accuracy {accuracy:.1%}", flush=True)

    show_model()
    for index in range(run["step"], options.steps):
        began, batch = time.perf_counter(), batches.batch(index, options.seed)
        run["params"], run["opt_state"], (loss, accuracy) = trainer.step(run["params"], run["opt_state"], base, batch)
        run["step"] = index + 1
        norm = ox.metrics(run["opt_state"])["health/global_norm"]
        figures = f"loss {loss:.4f}  accuracy {accuracy:.1%}  gradient norm {norm:.3f}  rate {rate(index):.2e}"
        print(f"step {run['step']}/{options.steps}  {figures}  {time.perf_counter() - began:.1f} s", flush=True)
        if saver and saver.save(run["step"], run | {"settings": settings}, force=run["step"] == options.steps):
            saver.wait()  # on a CPU, a step that ran beside the save would have to copy the weights
            training.release_freed_memory()
    show_model()
    if options.output:
        model.export(lora.merge(lora.attach(run["params"], base)), options.output)
        print(f"Wrote {options.output}")


def settings_of(options: argparse.Namespace, batches: data.Data) -> dict[str, Any]:
    """Returns what a resumed run must share with the saved one."""
    names = ("model", "length", "batches", "steps", "rate", "clip", "seed")
    settings = {name: getattr(options, name) for name in names}
    digest = hashlib.sha256()
    for batch in batches.train:
        digest.update(batch.tokens.tobytes())
    return settings | {"text": digest.hexdigest(), "lora": options.lora or 0}


def refuse_another_run(saver: ox.checkpoint.Checkpointer, given: dict[str, Any], folder: str) -> None:
    saved = saver.restore({"settings": given}, missing="init")["settings"]
    if changed := [f"--{name}" for name in given if saved[name] != given[name]]:
        raise ValueError(f"{folder} holds a run with another {' and '.join(changed)}. Pass a new --checkpoints folder.")


def make_empty_folder(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise ValueError(f"{folder} already holds files. Pass a new or empty --output folder.")


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    try:
        checkpoints: Any = contextlib.nullcontext()
        if options.checkpoints:
            checkpoints = ox.checkpoint.Checkpointer(
                options.checkpoints, save_interval=options.save_every, max_checkpoints=2
            )
        with checkpoints as saver:
            finetune(options, saver)
    except (ValueError, OSError) as error:
        print(f"error: {error}".replace("memory_limit", "--memory-limit"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    # A second run reads its compiled programs from here. JAX_COMPILATION_CACHE_DIR chooses another folder.
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(Path.home() / ".cache" / "jax"))
    sys.exit(main())
