import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drgrpo.models.spec import LayerShape, Shape
from drgrpo.rollout.layout import layout_of


def shape_with(windows):
    return Shape(10, 8, 1e-6, tuple(LayerShape(2, 1, 4, 8, 1.0, 0.0, 0.0, 0.0, window=window) for window in windows))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.sampled_from([8, 8, 512, math.inf]), min_size=1, max_size=60))
def test_each_layer_has_its_own_window_and_a_place_to_itself(windows):
    layout = layout_of(shape_with(windows))
    assert [layout.windows[table] for table in layout.tables] == windows
    assert len(set(zip(layout.tables, layout.stores.values(), strict=True))) == len(windows)
    assert len(layout.windows) * len(set(layout.stores.values())) <= 1.125 * len(windows)


@pytest.mark.parametrize(("layers", "tables"), [(18, 6), (26, 7), (34, 7), (48, 6)])
def test_gemma_needs_few_tables(layers, tables):
    windows = [512 if (index + 1) % 6 else math.inf for index in range(layers)]
    assert len(layout_of(shape_with(windows)).windows) == tables


def test_layers_with_one_window_share_one_table():
    assert layout_of(shape_with([4096] * 32)).windows == [4096]
