"""The contenders of `test_step` and `test_update`, which are all set up at once and then take the card in turn."""

import contextlib
import functools

from bench import step_peers, update_peers
from bench.harness import Contender
from bench.workload import NEW_TOKENS

CAPS_GIB = {"gsm8k_step": 22, "gsm8k_lora_step": 7, "capped_4b_lora_step": 22}
_LORA_4B = 16, "Qwen3-4B", 4 * NEW_TOKENS
# Each is closed after its turn, so those that take most of a card come last.
STEPS = {
    "step": (step_peers.drgrpo_step,),
    "gsm8k_step": (step_peers.drgrpo_step, "gsm8k", CAPS_GIB["gsm8k_step"]),
    "gsm8k_lora_step": (step_peers.drgrpo_step, "gsm8k", CAPS_GIB["gsm8k_lora_step"], 16),
    "capped_4b_lora_step": (step_peers.drgrpo_step, None, CAPS_GIB["capped_4b_lora_step"], *_LORA_4B),
    "4b_lora_step": (step_peers.drgrpo_step, None, None, *_LORA_4B),
    "trl_step": (step_peers.trl_step,),
    "hf_static_and_plain_update": (step_peers.hf_static_and_plain_update,),
}
UPDATES = {
    "update-64": (update_peers.drgrpo_update, 64),
    "update-640": (update_peers.drgrpo_update, 640),
    "compiled_update-64": (update_peers.padded_update, 64, True),
    "plain_update-64": (update_peers.padded_update, 64, False),
}


def take_turn(session, name):
    """A context with that contender, while all the others are idle."""
    return contextlib.closing(_set_up(session)[name])


@functools.cache
def _set_up(session):
    selected = {item.callspec.params.get("name") for item in session.items if hasattr(item, "callspec")}
    started = {name: Contender(*recipe, warm_ups=0) for name, recipe in (STEPS | UPDATES).items() if name in selected}
    for contender in started.values():
        session.config.add_cleanup(contender.close)
    for contender in started.values():
        contender.wait()
    return started
