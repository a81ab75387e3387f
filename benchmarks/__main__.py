"""Lists the benchmarks, or runs one: python -m benchmarks [NAME [ARGUMENT ...]]"""

import subprocess
import sys
from collections.abc import Sequence

# By purpose. Each name is a module of this package.
BENCHMARKS = {
    "Memory and time of a whole step": {
        "finetune": "a pretrained model fine-tuned beside Optax and PyTorch",
        "step": "train_step's peaks, speed and planning time, by the compilers and in real runs",
    },
    "Speed of an optimizer": {
        "speed": "comparisons against Optax's and PyTorch's optimizers",
        "wrappers": "the wrappers' steps beside those of another checkout",
        "device": "the kernels' tests and the comparisons, on a real GPU or TPU",
    },
    "Compiler figures (benchmarks/compiled.sh installs the GPU and TPU compilers)": {
        "compiled": "optimizer steps for a TPU and a GPU",
        "compiled.kernels": "the Pallas kernels for each kind of chip",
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
    # Anything else is a comparison or one of the comparisons' flags.
    name, *rest = arguments if arguments[0] in NAMES else ["speed", *arguments]
    return subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *rest], check=False).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
