"""The attention of other libraries' models is found. tests/models/test_models.py compares their steps."""

import pytest

from tests.attention.tools import sites
from tests.models import models

pytestmark = [pytest.mark.slow, pytest.mark.lenient]


@pytest.mark.parametrize(
    ("make", "file"),
    [(models.hugging_face_llama, "modeling_flax_llama.py"), (models.keras_hub_gemma, "gemma_attention.py")],
)
def test_a_models_attention_is_fused(make, file):
    loss, params, args, _ = make()
    (site,) = sites(loss, params, *args)
    assert site.kernel == "blocks", site
    assert file in site.where


def test_the_attention_of_tunixs_qwen_is_fused():
    (site,) = sites(models.qwen_loss, models.qwen_module(), models.TOKENS)
    assert site.kernel == "blocks", site
