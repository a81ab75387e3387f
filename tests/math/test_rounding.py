import jax.numpy as jnp
import numpy as np
import pytest

from optaxext._math.rounding import compensated_step, stream_key, uniform_noise


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_rounding_equals_numpys_at_and_between_all_numbers(dtype):
    numbers = np.arange(np.array(jnp.finfo(dtype).max, dtype).view(np.uint16) + 1, dtype=np.uint16).view(dtype)
    numbers = np.float64(numbers[np.float64(numbers) > 1e-35])
    targets = np.float32([numbers[:-1] + share * np.diff(numbers) for share in (0, 0.49, 0.5, 0.51)])
    targets = np.concatenate([targets, -targets])
    step, _ = compensated_step(jnp.zeros(targets.shape), targets, jnp.zeros(targets.shape), np.dtype(dtype))
    np.testing.assert_array_equal(step, np.float32(targets.astype(dtype)))


def test_noise_is_uniform_and_unrelated_across_entries_and_keys():
    noise = np.float64([uniform_noise(stream_key(np.uint32(step)), (256, 256)) for step in range(4)])
    assert 0 < noise.min() < noise.max() <= 1
    np.testing.assert_allclose(np.histogram(noise, 16, (0, 1))[0], noise.size / 16, rtol=0.03)
    for axis in range(3):
        assert abs(np.corrcoef(noise.ravel(), np.roll(noise, 1, axis).ravel())[0, 1]) < 0.008
