"""Lists the benchmarks, or runs one: python -m benchmarks [NAME [ARGUMENT ...]]"""

import subprocess
import sys
from collections.abc import Sequence

# By purpose. Each name is a module of this package.
BENCHMARKS = {
    "Memory and time of a whole step": {
        "finetune": "a pretrained model fine-tuned beside Optax and PyTorch",
        "attention": "a step with fused attention beside Optax's and PyTorch's, on a CPU",
        "memory_limit": "the time that a limit costs, and the real peak on a CPU or an accelerator",
        "train_step": "a process's real peak, and the time beside the plain step",
        "train_step.overhead": "what infer_axes adds to tracing, and a call of nnx.train_step beside nnx.jit",
    },
    "Speed of an optimizer": {
        "speed": "races against Optax's and PyTorch's optimizers",
        "device": "the kernels' tests and the races, on a real GPU or TPU",
    },
    "Compiler figures (benchmarks/compiled.sh installs the GPU and TPU compilers)": {
        "compiled": "optimizer steps for a TPU and a GPU",
        "compiled.kernels": "the Pallas kernels for each kind of chip",
        "compiled.memory_limit": "unmodified language models of real size under a limit",
        "compiled.tokens": "an 8B model's estimated tokens a second on an H100, beside an expert's step",
        "compiled.clips": "an 8B model behind a global clip, in one pass and in two",
        "compiled.train_step": "the peak of train_step, and the largest model that fits",
        "compiled.shared_products": "how NorMuon's products are shared between devices",
    },
    "Learning": {
        "learning": "our optimizers against a tuned AdamW",
        "learning.half_precision": "what bfloat16 weights lose, and what rounding wins back",
        "accumulation_study": "adaptive windows against tuned fixed ones",
        "accumulation_study.slow_link": "the time to a loss over a slow link",
    },
    "Checkpoints": {
        "checkpoint": "saves and restores beside plain Orbax",
        "checkpoint.save_memory": "the memory that a save takes",
    },
    "Agreement with other libraries": {
        "parity.optax_tests": "Optax's own tests, with ours swapped in",
        "parity.transformers_adafactor": "a fine-tune beside Transformers' own, and moved from it half-way",
    },
}
NAMES = [name for group in BENCHMARKS.values() for name in group]


def listing() -> str:
    width = max(map(len, NAMES))
    groups = [
        "\n".join([purpose, *(f"  {name:{width}}  {summary}" for name, summary in group.items())])
        for purpose, group in BENCHMARKS.items()
    ]
    return "\n\n".join(["python -m benchmarks NAME runs one of these, and NAME --help gives its options.", *groups])


def main(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(listing())
        return 0
    # Anything else is a race or one of the races' flags.
    name, *rest = arguments if arguments[0] in NAMES else ["speed", *arguments]
    return subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *rest], check=False).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
