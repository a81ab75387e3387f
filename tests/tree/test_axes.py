import re

import jax
import pytest

from optaxext import Axes
from optaxext._tree.axes import layout_of, require_rules_match


def leaf(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


@pytest.mark.parametrize(
    ("axes", "shape", "roles"),
    [
        (Axes(), (128, 3, 256), ((0,), (2,), ())),
        (Axes(), (127, 4096), ((), (), ())),
        (Axes(), (128, 128, 128), ((1,), (2,), ())),
        (Axes(stack=0), (512, 128, 128), ((1,), (2,), (0,))),
        (Axes(stack=-2), (512, 512), ((), (), (0,))),
        (Axes(rows=0, cols=[-1, 1]), (2, 3, 4), ((0,), (1, 2), ())),
        (Axes(rows=0, cols=1), (512,), ((), (), ())),
        (Axes(factored=False), (512, 512), ((), (), ())),
        ({"other": Axes(factored=False)}, (512, 512), ((0,), (1,), ())),
    ],
)
def test_roles_are_resolved_against_the_shape(axes, shape, roles):
    layout = layout_of(axes, "w", leaf(*shape))
    assert (layout.rows, layout.cols, layout.stack) == roles


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": 0}, "both rows and cols"),
        ({"rows": (), "cols": ()}, "both rows and cols"),
        ({"rows": 0, "cols": 1, "stack": 0}, "repeat an axis"),
        ({"stack": True}, "stack must be an axis"),
        ({"min_size": -1}, "min_size"),
        ({"factored": "no"}, "factored"),
    ],
)
def test_contradictory_axes_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        Axes(**options)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        (Axes(rows=0, cols=2), 'cols=2, which does not fit "dense/kernel" of shape (4, 3)'),
        (Axes(rows=1, cols=-1), 'one axis of "dense/kernel" (4, 3) two roles'),
        ({"kernel": Axes()}, "Nearest paths: dense/kernel"),
    ],
)
def test_axes_that_do_not_fit_name_the_leaf(axes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        require_rules_match(axes, {"dense/kernel": leaf(4, 3)})
