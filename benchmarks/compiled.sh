#!/bin/sh
# Installs the TPU and GPU compilers in an environment of their own, and runs the compile-only checks. Needs Linux on
# x86-64 and Python 3.11 or later ($PYTHON), but no accelerator. Arguments go to `python -m benchmarks.compiled`, or
# after a first argument `kernels` or `step` to that benchmark. $JAX names another JAX.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
venv=${VENV:-$root/.venv-compiled}
jax=${JAX:-0.10.2} # the recorded figures are this version's
case ${1:-} in
kernels) module=benchmarks.compiled.kernels && shift ;;
step) module=benchmarks.step && shift ;;
*) module=benchmarks.compiled ;;
esac

if [ ! -e "$venv/installed-$jax" ]; then
    rm -f "$venv"/installed-*
    "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --editable "$root[cards]" "jax==$jax"
    "$venv/bin/python" -m pip install --quiet "jax[tpu]==$jax" || echo "Without libtpu, only the GPU parts work." >&2
    touch "$venv/installed-$jax"
fi

# Without these, libtpu asks a cloud metadata server which machine this is.
export TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-4 TPU_WORKER_HOSTNAMES=localhost TPU_LOG_DIR=disabled
export JAX_PLATFORMS=cpu PYTHONPATH="$root"

# Compiling needs no network, so it gets none where the system allows that.
if unshare -n true 2>/dev/null; then
    exec unshare -n "$venv/bin/python" -m "$module" "$@"
fi
exec "$venv/bin/python" -m "$module" "$@"
