"""Rollouts through transformers' loop."""

import threading
from concurrent.futures import ThreadPoolExecutor

from drgrpo.rollout import StockEngine
from tests.models import tiny_model


def test_overlapping_rollouts_leave_the_models_settings_alone():
    model = tiny_model().train()
    settings, first_began, second_began = model.generation_config, threading.Event(), threading.Event()

    def end_in_the_order_begun(*_):
        if not first_began.is_set():
            first_began.set()
            second_began.wait(0.3)
        else:
            second_began.set()
            first.result()

    model.register_forward_pre_hook(end_in_the_order_begun)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(StockEngine(model).generate, [[3]], max_new_tokens=1)
        assert first_began.wait(30)
        pool.submit(StockEngine(model).generate, [[3]], max_new_tokens=1).result()
    assert model.generation_config is settings and model.training
