import jax
import numpy as np
from flax import nnx

from optaxext.demo.model import LanguageModel, Size, init_model


def test_no_prediction_sees_a_later_byte():
    model = nnx.merge(*init_model(Size(width=16, layers=1)))
    rows = np.array([list(b"abcdefgh"), list(b"abcdeXgh")], np.int32)
    first, second = np.asarray(nnx.jit(LanguageModel.__call__)(model, rows))
    np.testing.assert_allclose(first[:5], second[:5], atol=1e-6)
    assert (np.abs(first[5:] - second[5:]).max(axis=1) > 1e-4).all()


def test_paths_suit_the_starter_configs_and_kernels_are_large_enough_to_factor():
    params = nnx.to_pure_dict(nnx.state(nnx.eval_shape(lambda: LanguageModel(Size(), nnx.Rngs(0)))))
    shapes = {"/".join(str(key.key) for key in keys): leaf.shape for keys, leaf in jax.tree.leaves_with_path(params)}
    outside = {path for path in shapes if not path.startswith(("encoder/layers/0/", "encoder/layers/1/"))}
    assert outside == {"embed/embedding", "position/embedding", "norm/scale", "norm/bias", "head/kernel", "head/bias"}
    assert min(min(shape) for path, shape in shapes.items() if path.endswith("kernel")) >= 128
