"""What changes when a parameter joins an Optax optimizer late.

Adam corrects its bias by one count for all parameters. At step 10,000 that corrects nothing, so a second moment of
zero makes steps of up to 6.5 times the rate. No other first value would do, since the new gradients' size is unknown:
too small a guess still overshoots, and too large a one stalls the parameter. So the count starts again.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from optaxext.checkpoint._keys import Key


def restarted_corrections(values: Mapping[Key, Any], fresh: Collection[Key]) -> dict[Key, np.ndarray]:
    """What to put in place of some of `values`, of which those at `fresh` were not in the checkpoint."""
    joined = {key.owner for key in fresh}
    return {
        key: np.zeros(value.shape, value.dtype)
        for key, value in values.items()
        if key.owner in joined and key.field in key.facts.corrections
    }
