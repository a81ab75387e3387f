"""Which parameters are stored in half precision, although a wrapper may hand over float32 views of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from optaxext._tree import scope
from optaxext._tree.dtypes import is_half


def narrow_dtypes(params: Mapping[str, Any]) -> dict[str, np.dtype]:
    """The stored dtype of each half-precision parameter that has entries."""
    stored = {path: scope.true_leaf(path, param) for path, param in params.items() if param.size}
    return {path: np.dtype(leaf.dtype) for path, leaf in stored.items() if is_half(leaf)}
