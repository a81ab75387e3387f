from tests.step.conftest import promotion, verified_passes  # noqa: F401
