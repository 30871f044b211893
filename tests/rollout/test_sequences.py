"""Work that is added, paused, extended, set aside and dropped while the engine runs."""

import contextlib
import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import drgrpo
from drgrpo.models.spec import describe
from drgrpo.rollout import StockEngine, prefill, runner, stock
from drgrpo.rollout.capacity import Capacity, costs_of
from drgrpo.rollout.engine import BatchEngine
from drgrpo.rollout.scheduler import Scheduler
from drgrpo.rollout.sequence import StringStops
from drgrpo.rollout.weights import WeightReader
from drgrpo.utils import cuda_graphs
from tests.memory import gpu_with_room_for
from tests.models import FAMILIES, HYBRIDS, tiny_model
from tests.rollout.test_engine import PROMPTS, Letters

ENDLESS = drgrpo.SamplingParams(eos_token_id=())
# About one token in twelve ends a turn.
TURNS = drgrpo.SamplingParams(temperature=0.8, eos_token_id=range(2, 10))

pytestmark = pytest.mark.filterwarnings("ignore:.*CuteDSL attention kernel takes all bfloat16")


@pytest.fixture(autouse=True)
def bursts_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(runner.Runner, "burst", 5)


@pytest.fixture
def prefilled(monkeypatch):
    seen, run = [], prefill.Prefiller.run
    monkeypatch.setattr(prefill.Prefiller, "run", lambda self, new: seen.extend(new) or run(self, new))
    return seen


def tokens_of(sequences):
    return [sequence.trajectory().tokens.tolist() for sequence in sequences]


def run_out(engine):
    ended = []
    while engine.has_work:
        ended += engine.step()
    return ended


def converse(engine, params=TURNS, turns=3, n=2):
    """Each turn but the last gets an observation, whose length depends on the sequence alone."""
    sequences = engine.add(PROMPTS, n, 200, params, seed=0, keep_cache=True)
    turns_left = dict.fromkeys(sequences, turns)
    while engine.has_work:
        for sequence in engine.step():
            turns_left[sequence] -= 1
            observation = [20 + i for i in range(7 * sequence.length % 45)]
            if turns_left[sequence] and len(observation) < sequence.room:
                engine.extend(sequence, observation)
            else:
                engine.drop(sequence)
    return [sequence.trajectory() for sequence in sequences]


@torch.no_grad()
def errors_against_stock(model, trajectories):
    errors = []
    for each in trajectories:
        ids = torch.tensor(each.tokens[None], device=model.device)
        logprobs = (model(ids).logits[0, :-1].float() / each.params.temperature).log_softmax(1)
        expected = logprobs.gather(1, ids[0, 1:, None])[:, 0].cpu().numpy()
        errors.append(each.logprobs[1:] - expected * each.sampled[1:])
    return np.abs(np.concatenate(errors))


@pytest.mark.parametrize("family", [*FAMILIES, *HYBRIDS])
def test_turns_on_a_kept_cache_equal_a_stock_forward_pass_and_nothing_is_prefilled_twice(device, family, prefilled):
    model = tiny_model(family, device=device)
    trajectories = converse(drgrpo.Engine(model))
    assert errors_against_stock(model, trajectories).max() < 1e-4
    given = sum(len(each.completion) - each.length for each in trajectories)
    assert given > 200
    assert sum(len(each.tokens) for each in prefilled) == sum(len(prompt) - 1 for prompt in PROMPTS) + given


@pytest.mark.parametrize("family", ["mistral", "lfm2"])
def test_turns_are_right_in_padded_batches_that_cut_rows_in_two(family, monkeypatch):
    """A GPU's path, with steps in the place of their graphs."""
    monkeypatch.setattr(runner.ops, "has_kernels", lambda _: True)
    monkeypatch.setattr(runner.ops, "building_ahead", contextlib.nullcontext)
    monkeypatch.setattr(cuda_graphs, "capture", lambda steps: steps)
    for name, value in (("_STEP", 12), ("PREFILL_TOKENS", 24), ("_ROWS", 3)):
        monkeypatch.setattr(prefill, name, value)
    model = tiny_model(family)
    assert errors_against_stock(model, converse(drgrpo.Engine(model))).max() < 1e-4


def test_a_trainers_engine_reads_the_weights_once_though_paused_sequences_lose_their_pages(monkeypatch):
    reads, read, model = [], WeightReader.read, tiny_model()
    monkeypatch.setattr(WeightReader, "read", lambda *arguments: reads.append(1) or read(*arguments))
    engine = BatchEngine(model, memory_budget=Capacity(2, 4).bytes(costs_of(describe(model).shape, torch.float32)))
    sequences = engine.add([[7, 8, 9]], 8, 60, TURNS, seed=0, keep_cache=True)
    paused = [sequence for sequence in run_out(engine) if sequence.room > 2]
    assert len(engine._fused._scheduler.paused) < len(paused)
    for sequence in paused:
        engine.extend(sequence, [20, 21])
    run_out(engine)
    assert len(reads) == 1
    assert errors_against_stock(model, [sequence.trajectory() for sequence in sequences]).max() < 1e-4


def test_attention_is_told_of_every_page_that_neighbours_share_and_of_no_other(monkeypatch):
    told, attend = [], runner.ops.paged_attention

    def checked(*arguments):
        table, _, slot, _, shared = arguments[7:12]
        for row in range(1, len(table)):
            if min(slot[row - 1 : row + 1]) >= 0:
                told.append(int(shared[row]))
                assert told[-1] == (table[row] == table[row - 1]).cumprod(0).sum()
        return attend(*arguments)

    monkeypatch.setattr(runner.ops, "paged_attention", checked)
    converse(drgrpo.Engine(tiny_model(), memory_budget=900_000), n=3)
    assert 0 in told and max(told) > 1


@pytest.mark.gpu
def test_a_batch_that_is_large_enough_for_bundles_is_within_twice_the_error_of_transformers():
    model, exact = (tiny_model("qwen3", dtype=torch.bfloat16, device="cuda") for _ in range(2))
    # Rows end at different times, so that groups straddle bundles.
    sampled = drgrpo.Engine(model).sample(PROMPTS * 20, 7, 40, TURNS, seed=0)[::5]
    plain = StockEngine(model).sample(PROMPTS * 4, 7, 40, TURNS, seed=0)
    errors = [
        np.linalg.norm(errors_against_stock(exact.float(), x)) / sum(t.length for t in x) ** 0.5
        for x in (sampled, plain)
    ]
    assert errors[0] <= 2 * errors[1]


def test_turns_in_bfloat16_are_within_twice_the_error_of_transformers(device):
    model, exact = (tiny_model(dtype=torch.bfloat16, device=device) for _ in range(2))
    fused, plain = (converse(engine(model)) for engine in (drgrpo.Engine, StockEngine))
    errors = [
        np.linalg.norm(errors_against_stock(exact.float(), x)) / sum(t.length for t in x) ** 0.5 for x in (fused, plain)
    ]
    assert errors[0] <= 2 * errors[1]


@pytest.mark.parametrize(
    "params",
    [
        TURNS,
        drgrpo.SamplingParams(eos_token_id=(), stop_strings=["dab", "ccc", "aab"]),
        replace(TURNS, repetition_penalty=3.0, min_new_tokens=4, min_p=0.05),
    ],
)
def test_turns_are_the_same_with_a_cramped_cache_and_through_transformers(params):
    model = tiny_model()
    engines = [drgrpo.Engine(model, Letters(), memory_budget=x) for x in (None, 900_000)]
    expected, *others = (converse(engine, params) for engine in (*engines, StockEngine(model, Letters())))
    assert errors_against_stock(model, expected).max() < 1e-4
    for found in others:
        assert [each.tokens.tolist() for each in found] == [each.tokens.tolist() for each in expected]


@pytest.mark.parametrize("text", ["a😀\naaaa", "a\n😀aaa", "😀😀\n😀😀"])
def test_a_stop_string_is_found_among_byte_tokens_wherever_the_bursts_end(text):
    """As in Mistral's tokenizer, where a newline is a byte token."""
    spelling = Tokenizer(models.BPE({f"<0x{i:02X}>": i for i in range(256)} | {"a": 256}, [], byte_fallback=True))
    spelling.decoder = decoders.ByteFallback()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=spelling)
    ids, stops = tokenizer.encode(text), StringStops([], ("\n",), tokenizer)
    end = ids.index(ord("\n")) + 1
    for checked in range(end):
        found = [stops.find(np.array(ids[:length]), 0, checked) for length in range(checked + 1, len(ids) + 1)]
        assert found == [None] * (end - checked - 1) + [end] * (len(ids) - end + 1)


# The seven local layers leave one place of their four sets empty.
MIXED = ["full_attention" if index in (1, 4) else "sliding_attention" for index in range(9)]


@pytest.mark.parametrize(
    ("family", "settings", "pages"),
    [("mistral", {"num_hidden_layers": 1}, 12), ("gemma3_text", {"num_hidden_layers": 9, "layer_types": MIXED}, 15)],
    ids=["mistral", "gemma3"],
)
def test_a_window_frees_the_pages_behind_it(monkeypatch, device, family, settings, pages):
    """Four rows that would fill 21 pages run side by side, and a stop string ends turns in the midst of bursts."""
    model = tiny_model(family, sliding_window=20, device=device, **settings)
    costs = costs_of(describe(model).shape, torch.float32)
    engine = drgrpo.Engine(model, Letters(), memory_budget=Capacity(4, pages).bytes(costs))
    monkeypatch.setattr(Scheduler, "_evict", lambda self: pytest.fail("out of pages"))
    params = drgrpo.SamplingParams(eos_token_id=(), stop_strings=["ab"])
    sequences = engine.add([[5, 6, 7]], 4, 160, params, seed=0, keep_cache=True)
    while engine.has_work:
        for sequence in engine.step():
            engine.extend(sequence, [20, 21]) if sequence.room > 2 else engine.drop(sequence)
    trajectories = [sequence.trajectory() for sequence in sequences]
    assert all(len(each.completion) > each.length for each in trajectories)
    assert errors_against_stock(model, trajectories).max() < 1e-4


def test_a_quarter_of_the_cache_gives_the_same_tokens(monkeypatch):
    model, options = tiny_model(), {"n": 4, "max_new_tokens": 150, "seed": 3, "eos_token_id": ()}
    roomy = drgrpo.Engine(model)
    expected = roomy.generate(PROMPTS, **options)
    costs = costs_of(roomy._fused.runner.decoder.shape, torch.float32)
    needed = 7 + 20 * 5
    cramped, set_aside = drgrpo.Engine(model, memory_budget=Capacity(12, needed // 4).bytes(costs)), []
    queue = Scheduler._queue_first
    monkeypatch.setattr(Scheduler, "_queue_first", lambda self, x: set_aside.append(x) or queue(self, x))
    found = cramped.generate(PROMPTS, **options)
    assert cramped._fused.runner.capacity.pages == needed // 4 and set_aside
    assert found.token_lists() == expected.token_lists()
    torch.testing.assert_close(found.logprobs, expected.logprobs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("engine", [drgrpo.Engine, StockEngine])
def test_work_added_meanwhile_changes_no_sequence(device, engine):
    model, greedy = tiny_model(device=device), drgrpo.SamplingParams(temperature=0)
    work = [(PROMPTS[:2], 2, [3, 60, 9, 30], ENDLESS), (PROMPTS[2:], 4, 20, ENDLESS), (PROMPTS, 1, 8, greedy)]
    expected = [each.tokens.tolist() for x in work for each in drgrpo.Engine(model).sample(*x, seed=1)]
    engine, sequences, ended = engine(model), [], []
    for arguments in work:
        sequences += engine.add(*arguments, seed=1)
        ended += engine.step() + engine.step()
    assert len(engine.generate(PROMPTS[:1], max_new_tokens=3).tokens) == 1
    ended += run_out(engine)
    assert len(ended) == len(sequences) and set(ended) == set(sequences)
    assert tokens_of(sequences) == expected


def test_a_sequence_is_handed_back_while_others_run_and_a_dropped_one_never():
    engine = drgrpo.Engine(tiny_model())
    short, dropped, long = engine.add(PROMPTS[:1], 3, [4, 50, 50], ENDLESS)
    assert engine.step() == engine.step() == [] and engine.step() == [short] and not long.has_ended
    engine.drop(dropped)
    assert run_out(engine) == [long] and dropped.trajectory().length == 8


def test_a_thread_that_waits_during_a_step_gets_in_before_the_next(monkeypatch):
    engine, start = drgrpo.Engine(tiny_model()), runner.Runner.start
    (sequence,) = engine.add(PROMPTS[:1], 1, 50, ENDLESS)
    dropping = threading.Thread(target=engine.drop, args=[sequence])

    def start_with_a_thread_waiting(*arguments):
        dropping.start()
        while dropping.is_alive() and engine._next_in_line.acquire(blocking=False):
            engine._next_in_line.release()
        start(*arguments)

    monkeypatch.setattr(runner.Runner, "start", start_with_a_thread_waiting)
    assert run_out(engine) == [] and sequence.room == 50
    dropping.join()


def test_an_extension_after_release_or_new_weights_reads_the_model_again():
    model = tiny_model()
    engine = drgrpo.Engine(model)
    (sequence,) = engine.add(PROMPTS[2:3], 1, 200, TURNS, seed=0, keep_cache=True)
    run_out(engine)
    engine.release()
    engine.extend(sequence, [11, 12])
    assert run_out(engine) == [sequence]
    assert errors_against_stock(model, [sequence.trajectory()]).max() < 1e-4
    model.model.layers[0].mlp.up_proj.weight.data.fill_(torch.nan)
    engine.extend(sequence, [])
    with pytest.raises(FloatingPointError):
        run_out(engine)


def test_a_bad_extension_is_refused_and_changes_nothing():
    engine = drgrpo.Engine(tiny_model())
    (sequence,) = engine.add(PROMPTS[:1], 1, 200, TURNS, seed=0, keep_cache=True)
    with pytest.raises(drgrpo.UsageError, match="only a sequence that has ended"):
        engine.extend(sequence, [3])
    run_out(engine)
    before = tokens_of([sequence])
    for ids, message in [([97], "the extension has id 97"), ([3] * sequence.room, "no room for a reply")]:
        with pytest.raises(drgrpo.UsageError, match=message):
            engine.extend(sequence, ids)
    assert tokens_of([sequence]) == before and not engine.has_work


def test_only_the_engine_that_made_a_sequence_takes_it():
    engine, other = (drgrpo.Engine(tiny_model()) for _ in range(2))
    (sequence,) = engine.add(PROMPTS[:1], 1, 200, TURNS, seed=0, keep_cache=True)
    run_out(engine)
    for taker, given in [(other, sequence), (engine, [sequence]), (engine, sequence.trajectory())]:
        with pytest.raises(drgrpo.UsageError, match="this engine's `add`"):
            taker.extend(given, [3])
        with pytest.raises(drgrpo.UsageError, match="this engine's `add`"):
            taker.drop(given)
    assert sequence.has_ended and not other.has_work
    engine.drop(sequence)
    engine.drop(sequence)
    forgotten = weakref.ref(sequence.request)
    del sequence
    assert forgotten() is None


def fail_at(monkeypatch, owner, name, calls, error):
    function, count = getattr(owner, name), iter(range(10**9))

    def failing(*arguments, **options):
        if next(count) in calls:
            raise error
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize(
    ("engine", "owner", "name", "calls"),
    [
        (drgrpo.Engine, runner.Runner, "__init__", [0, 1]),
        (drgrpo.Engine, prefill.Prefiller, "run", [0, 3]),
        (drgrpo.Engine, runner.Runner, "step", [12]),
        (StockEngine, stock, "_record", [4, 30]),
    ],
)
def test_running_out_of_memory_shrinks_the_cache_and_goes_on(monkeypatch, engine, owner, name, calls):
    model, options = tiny_model(), {"n": 2, "max_new_tokens": 40, "seed": 0}
    expected = drgrpo.Engine(model).generate(PROMPTS, **options).token_lists()
    fail_at(monkeypatch, owner, name, calls, torch.OutOfMemoryError())
    with pytest.warns(drgrpo.SlowPathWarning, match="ran out of memory") as caught:
        assert engine(model).generate(PROMPTS, **options).token_lists() == expected
    assert len(caught) == len(calls)


@pytest.mark.filterwarnings("ignore:.*ran out of memory")
@pytest.mark.parametrize(
    ("engine", "owner", "name"), [(drgrpo.Engine, runner.Runner, "__init__"), (StockEngine, stock, "_record")]
)
def test_with_no_memory_for_one_row_the_error_stands_and_the_engine_is_as_new(monkeypatch, engine, owner, name):
    engine = engine(tiny_model())
    fail_at(monkeypatch, owner, name, range(100), torch.OutOfMemoryError())
    with pytest.raises(torch.OutOfMemoryError):
        engine.generate(PROMPTS, n=2, max_new_tokens=40)
    assert not engine.has_work
    monkeypatch.undo()
    sequences = engine.add(PROMPTS, 2, 1)
    assert (engine.step() or engine.step()) == sequences


@pytest.mark.gpu
def test_a_budget_above_the_gpus_memory_is_cut_down_to_it():
    model, options = tiny_model(device="cuda"), {"n": 200, "max_new_tokens": 400, "seed": 0, "eos_token_id": range(9)}
    expected = drgrpo.Engine(model).generate(PROMPTS, **options).token_lists()
    with gpu_with_room_for(5e8), pytest.warns(drgrpo.SlowPathWarning, match="ran out of memory"):
        found = drgrpo.Engine(model, memory_budget=1 << 40).generate(PROMPTS, **options).token_lists()
    # Another batch size may round a sum differently.
    assert sum(a == b for a, b in zip(found, expected, strict=True)) > 0.99 * len(expected)


def test_an_interrupted_step_loses_nothing(monkeypatch):
    model = tiny_model()
    expected = [each.tokens.tolist() for each in drgrpo.Engine(model).sample(PROMPTS, 2, 30, seed=0)]
    engine = drgrpo.Engine(model)
    sequences = engine.add(PROMPTS, 2, 30, seed=0)
    fail_at(monkeypatch, runner.Runner, "step", [12], KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        run_out(engine)
    run_out(engine)
    assert tokens_of(sequences) == expected
