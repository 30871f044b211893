"""Plain layers run by hand, beside any others, and their kernels are built before the first update."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

from custom_ops import backends
from drgrpo.update import forward
from drgrpo.update.product import Product
from tests.models import FAMILIES
from tests.update.helpers import (
    backward_by_hand,
    distance,
    gradients,
    make_updater,
    masters,
    saved_batch,
    small_model,
    varlen_on_the_cpu,
)

ONE_GROUP = {"prompt_lengths": [7], "lengths": [[4, 9]], "rewards": [[1.0, 0.0]]}


@pytest.fixture
def stock_layers(monkeypatch):
    """The index of each layer that went through transformers' own forward pass."""
    indices, run = [], forward._run_layer
    monkeypatch.setattr(forward, "_run_layer", lambda x, *rest: indices.append(x.self_attn.layer_idx) or run(x, *rest))
    return indices


def adapted(model, **settings):
    torch.manual_seed(0)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False} | settings
    return get_peft_model(model, LoraConfig(**settings)).eval()


def assert_gradients_are_autograds(updater, model, **shape):
    batch = saved_batch(model, **shape)
    batch.step(updater)
    assert distance(gradients(updater), backward_by_hand(model, batch)[2]) < 1e-4


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_runs_by_hand_with_checkpointing(stock_layers, family, has_lora):
    model = adapted(small_model(family)) if has_lora else small_model(family)
    updater = make_updater(copy.deepcopy(model), gradient_checkpointing=True, micro_batch_tokens=20)
    assert_gradients_are_autograds(updater, model)
    assert not stock_layers


def test_every_bias_and_any_frozen_weight(stock_layers):
    model = small_model("llama", attention_bias=True, mlp_bias=True)
    for weight in list(model.parameters())[::3]:
        weight.requires_grad_(False)
    assert_gradients_are_autograds(make_updater(copy.deepcopy(model)), model)
    assert not stock_layers


@pytest.mark.parametrize(("head_size", "is_joint"), [(64, True), (6, False)])
def test_q_k_and_v_share_one_sum_where_theirs_are_neighbours(head_size, is_joint):
    model = small_model(head_dim=head_size, hidden_size=20)
    updater = make_updater(copy.deepcopy(model), micro_batch_tokens=20)
    attention = updater.model.model.layers[0].self_attn
    for kind in ("weight", "bias"):
        weights = [attention.get_parameter(f"{name}_proj.{kind}") for name in "qkv"]
        assert (updater.optimizer.joint_gradient_of(weights) is not None) == is_joint
    assert_gradients_are_autograds(updater, model)


def test_only_the_layer_that_is_not_plain_is_left_to_transformers(stock_layers):
    model = adapted(small_model(num_hidden_layers=3), target_modules=["up_proj"], layers_to_transform=1, use_dora=True)
    for name, weight in model.named_parameters():
        weight.requires_grad_("up_proj.base_layer" not in name)
    assert_gradients_are_autograds(make_updater(copy.deepcopy(model)), model)
    assert stock_layers == [1]


def test_a_merged_adapter_is_not_added_again(stock_layers):
    model = adapted(small_model())
    merged = model.base_model.model.model.layers[0].self_attn.k_proj
    merged.merge()
    merged.requires_grad_(False)
    assert_gradients_are_autograds(make_updater(copy.deepcopy(model)), model)
    assert not stock_layers


def test_a_hook_counts_for_as_long_as_it_is_there(stock_layers):
    model, updater = small_model(), make_updater(small_model())
    norms = (each.model.layers[1].input_layernorm for each in (model, updater.model))
    hooks = [norm.register_forward_hook(lambda _, __, output: 2 * output) for norm in norms]
    assert_gradients_are_autograds(updater, model)
    for hook in hooks:
        hook.remove()
    assert_gradients_are_autograds(updater, model)
    assert stock_layers == [1]


def add_an_adapter(model):
    torch.manual_seed(0)
    model.add_adapter("second", LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])
    for name, weight in model.named_parameters():
        weight.requires_grad_(".default." in name)


def replace_a_forward(model):
    mlp = model.base_model.model.model.layers[0].mlp
    mlp.forward = lambda x: 2 * type(mlp).forward(mlp, x)


def swap_a_module(model):
    model.base_model.model.model.layers[0].mlp.act_fn = torch.nn.ReLU()


def hook_a_gradient(model):
    next(weight for weight in model.parameters() if weight.requires_grad).register_hook(lambda grad: 9 * grad)


@pytest.mark.parametrize("change", [add_an_adapter, replace_a_forward, swap_a_module, hook_a_gradient])
def test_a_change_to_the_model_after_the_updater_is_made_counts(change):
    model = adapted(small_model(), target_modules="all-linear")
    updater = make_updater(copy.deepcopy(model))
    change(model), change(updater.model)
    assert_gradients_are_autograds(updater, model)


def test_the_callers_autocast_changes_no_gradient():
    updaters = [make_updater(small_model()) for _ in range(2)]
    batch = saved_batch(small_model())
    batch.step(updaters[0])
    with torch.autocast("cpu", torch.bfloat16):
        batch.step(updaters[1])
    assert distance(*map(gradients, updaters)) == 0


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_layers_activations_are_freed_as_soon_as_they_can_be(monkeypatch, checkpointing):
    results, alive, run, add = [], [], Product.forward, Product.add_gradients

    def run_and_watch(*arguments):
        results.append(weakref.ref((result := run(*arguments))[0]))
        return result

    def count_and_add(*arguments):
        alive.append(sum(result() is not None for result in results))
        add(*arguments)

    monkeypatch.setattr(Product, "forward", run_and_watch)
    monkeypatch.setattr(Product, "add_gradients", count_and_add)
    updater = make_updater(small_model(num_hidden_layers=6), gradient_checkpointing=checkpointing)
    gc.disable()
    try:
        saved_batch(small_model(num_hidden_layers=6)).step(updater)
    finally:
        gc.enable()
    # Of its five products' results, a layer keeps gate, up and two hidden states, or with checkpointing one.
    assert alive[0] <= (6 + 4 if checkpointing else 6 * 4) and alive[-1] <= 4
    assert not any(result() is not None for result in results)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.parametrize("family", ["phi3", "gemma3_text"])
def test_the_kernels_give_those_gradients_and_a_rehearsal_asks_for_each_build(monkeypatch, family):
    from triton.runtime.interpreter import InterpretedFunction

    from custom_ops.triton_kernels import builds

    def build_of(kernel, arguments):
        kinds = (getattr(x, "dtype", type(x)) for x in arguments)
        constants = [x for name, x in zip(kernel.arg_names, arguments, strict=True) if name.isupper()]
        return kernel.fn.__name__, *kinds, *constants

    def run_and_note(kernel, *arguments, **options):
        launched.add(build_of(kernel, arguments))
        return run(kernel, *arguments, **options)

    rehearsed, launched, run = set(), set(), InterpretedFunction.run
    monkeypatch.setattr(InterpretedFunction, "run", run_and_note)
    monkeypatch.setattr(builds, "_build", lambda kernel, given, _, after: rehearsed.add(build_of(kernel, given)))
    monkeypatch.setattr(builds, "driver", mock.Mock())
    monkeypatch.setattr(backends, "triton_or_torch", lambda _: "triton")
    monkeypatch.setattr("drgrpo.update.updater.has_kernels", lambda _: True)
    model = small_model(family, num_attention_heads=2, num_key_value_heads=1, head_dim=16)
    with varlen_on_the_cpu():
        updater = make_updater(copy.deepcopy(model))
    assert not launched and distance(masters(updater), {name: x.detach() for name, x in model.named_parameters()}) == 0
    assert not any(value.any() for name in masters(updater) for value in updater.optimizer.state_of(name).values())
    assert_gradients_are_autograds(updater, model, **ONE_GROUP)
    assert launched == rehearsed


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"lora_rank": 8, "beta": 0.1}], ids=str)
@pytest.mark.parametrize("family", ["qwen2", "phi3", "gemma3_text"])
def test_no_update_builds_a_kernel_whatever_its_sizes(monkeypatch, family, settings):
    from concurrent.futures import wait

    from triton import knobs

    from custom_ops.triton_kernels import builds

    fast = make_updater(small_model(family, device="cuda"), dtype="bfloat16", **settings)
    plain = make_updater(small_model(family, device="cuda"), implementation="stock", **settings)
    assert not any(build.exception() for build in wait(builds._pending).done)
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **build: pytest.fail(f"built {build['repr']}"))
    long = {"prompt_lengths": [200, 129], "lengths": [[300, 150], [2, 257]], "rewards": [[1.0, 0.0]] * 2}
    for shape in ({}, long, ONE_GROUP):
        batch = saved_batch(small_model(family, device="cuda"), **shape)
        batch.step(fast), batch.step(plain)
        assert distance(gradients(fast), gradients(plain)) < 0.1
