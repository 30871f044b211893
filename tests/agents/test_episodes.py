"""What happens between the turns: calls, their faults, and the limits."""

import asyncio
import itertools
import random
import sys
import threading

import pytest
import torch

import drgrpo
from drgrpo.rewards import RewardError, math_answer
from drgrpo.rollout.weights import WeightReader
from tests.agents.helpers import (
    ROWS,
    Counter,
    Game,
    add,
    agent_trainer,
    call,
    dictate,
    echo,
    on_the_cpu,  # noqa: F401
    play,
    talkative_model,
)

PATIENCE = 20


def played(monkeypatch, scripts, n=1, **arguments):
    trainer = agent_trainer(**arguments)
    dictate(monkeypatch, trainer.collector.tokenizer, scripts)
    return play(trainer, n)


def told(trajectory):
    return [message["content"] for message in trajectory.episode.messages if message["role"] != "assistant"]


def test_an_episode_plays_to_its_end_while_another_waits_for_its_tool(monkeypatch):
    others_are_done = threading.Event()

    def wait() -> bool:
        """Wait."""
        return others_are_done.wait(PATIENCE)

    def release() -> None:
        """Release."""
        others_are_done.set()

    scripts = [[call("wait"), "Done"], [call("add", a=1, b=1), call("add", a=2, b=2), call("release"), "Done"]]
    waiting, other = played(monkeypatch, scripts, n=2, tools=[wait, release, add])
    assert told(waiting) == ["True"] and told(other) == ["2", "4", "None"]


def test_calls_run_side_by_side_and_answer_in_their_order(monkeypatch):
    everyone = threading.Barrier(6, timeout=PATIENCE)

    def meet(name: str) -> str:
        """Meet.

        Args:
            name: Who.
        """
        everyone.wait()
        return name

    async def meet_async() -> str:
        """Meet."""
        return await asyncio.to_thread(meet, "async")

    turn = call("meet", name="a") + call("meet_async") + call("meet", name="b")
    episodes = played(monkeypatch, [[turn, "Done"]], n=2, tools=[meet, meet_async])
    assert list(map(told, episodes)) == [["a", "async", "b"]] * 2


def test_an_environments_calls_take_turns(monkeypatch):
    class Slow(Counter):
        async def double(self) -> int:
            """Double."""
            await asyncio.sleep(0.02)
            self.count *= 2
            return self.count

    turn = call("step_up", by=1) + call("double") + call("step_up", by=1)
    assert told(played(monkeypatch, [[turn, "Done"]], factory=Slow)[0]) == ["1", "2", "3"]


def test_samples_do_not_depend_on_who_answers_first():
    def tokens(delays):
        places = itertools.count()

        class Delayed(Game):
            def reset(self):
                self.left, self.delay = 3, delays[next(places)]

            async def step(self, reply):
                await asyncio.sleep(self.delay)
                return super().step(reply)

        episodes = play(agent_trainer(factory=Delayed, model=talkative_model), n=2, indices=[0, 1])
        return [x.tokens.tolist() for x in episodes]

    found = tokens([0, 0.01, 0.02, 0.04])
    assert found == tokens([0.04, 0.02, 0.01, 0]) and len(set(map(tuple, found))) == 4


def test_each_fault_becomes_a_message_and_the_episode_goes_on(monkeypatch):
    ended = threading.Event()

    def fail(how: str) -> int:
        """Fail.

        Args:
            how: How.
        """
        ways = {"raise": lambda: 1 / 0, "exit": lambda: sys.exit("bye"), "hang": ended.wait, "huge": lambda: 10**5000}
        return ways[how]()

    async def fail_async(how: str) -> None:
        """Fail.

        Args:
            how: How.
        """
        await asyncio.sleep(PATIENCE) if how == "hang" else fail(how)

    faults = {
        call("fail", how="raise"): "division by zero",
        call("fail", how="exit"): "bye",
        call("fail", how="hang"): "timed out after 0.5 seconds",
        call("fail", how="huge"): "Exceeds the limit",
        call("fail_async", how="exit"): "bye",
        call("fail_async", how="hang"): "timed out after 0.5 seconds",
        call("fail_async", what=1): "unexpected keyword argument",
        call("missing"): "Tool missing not found",
        '<tool_call>{"name": "fail", "arguments": [1]}</tool_call>': "must be a mapping",
        '<tool_call>{"name": "fail"</tool_call>': "could not be parsed",
        '<tool_call>{"arguments": {}}</tool_call>': "could not be parsed: it names no tool",
        "<tool_call>7": "could not be parsed",
    }
    scripts = [[turn, "Sorry"] for turn in faults]
    episodes = played(monkeypatch, scripts, n=len(faults), tools=[fail, fail_async], tool_timeout=0.5)
    ended.set()
    for x, error in zip(episodes, faults.values(), strict=True):
        assert told(x)[0].startswith("{'error': ") and error in told(x)[0]
        assert (x.episode.messages[-1]["content"], x.episode.calls, x.episode.failures) == ("Sorry", 1, 1)


def test_a_step_that_raises_or_hangs_is_answered_and_a_hung_environment_is_not_used_again(monkeypatch):
    ended, made = threading.Event(), []

    class Touchy(drgrpo.Environment):
        def __init__(self):
            made.append(self)

        def step(self, reply):
            return None, ended.wait() if reply == "hang" else int(reply), True

    trainer = agent_trainer(factory=Touchy, rewards=None, tool_timeout=0.3)
    dictate(monkeypatch, trainer.collector.tokenizer, [["x", "1"], ["hang", "2"]])
    wrong, hung = play(trainer, n=2)
    ended.set()
    assert "invalid literal" in told(wrong)[0] and "timed out" in told(hung)[0]
    assert (wrong.reward, hung.reward, len(made)) == (1, 2, 2)
    assert [x.reward for x in play(trainer, n=2)] == [1, 1] and len(made) == 3


def test_long_output_is_cut_with_a_note_and_broken_text_is_mended(monkeypatch):
    turns = [call("echo", text="x" * 30), call("echo", text="\ud800"), "Done"]
    [x] = played(monkeypatch, [turns], tools=[echo], max_tool_output=8)
    assert told(x)[0] == "x" * 8 + "\n[22 more characters were cut]" and x.episode.turns == 3


@pytest.mark.parametrize("limit", [0, 1])
def test_the_limit_on_turns_leaves_the_last_call_unmade_but_the_last_reply_paid(monkeypatch, limit):
    [x] = played(monkeypatch, [[call("add", a=1, b=2)]], tools=[add], max_tool_calling_iterations=limit)
    assert (x.episode.turns, x.episode.calls, x.episode.is_over) == (limit + 1, limit, False)
    [x] = played(monkeypatch, [["abcd"]], factory=Game, rewards=None, max_tool_calling_iterations=limit)
    assert (x.episode.turns, x.reward, x.episode.is_over, len(told(x))) == (limit + 1, (limit + 1) / 2, False, limit)


def test_a_turn_with_no_call_goes_to_the_plain_environment(monkeypatch):
    [x] = played(monkeypatch, [["a", call("add", a=1, b=2), "b"]], tools=[add], factory=Game)
    assert told(x) == ["2 left", "3", "1 left"]


def test_built_in_rewards_judge_the_last_reply_and_no_tools_output(monkeypatch):
    rows, asks = [{"prompt": "What is 20 + 22?", "answer": "42"}], call("add", a=42, b=0)
    scripts = [[asks, "It is 42."], [asks, "No idea."], [asks, call("echo", text="42")]]
    arguments = {"tools": [add, echo], "max_tool_calling_iterations": 1}
    episodes = played(monkeypatch, scripts, n=3, rewards=math_answer, rows=rows, **arguments)
    assert [x.reward for x in episodes] == [1, 0, 0]


def test_a_group_plays_one_problem_unless_its_environment_draws_for_itself():
    class Drawing(Game):
        source = random

        async def get_reward(self):
            return self.number

        def reset(self):
            self.left, self.number = 1, self.source.randrange(10**6)
            return f" {self.number}"

    trainer = agent_trainer(factory=Drawing, rewards=None, model=talkative_model)
    first, again = ([x.reward for x in play(trainer, n=2, indices=[0, 0])] for _ in range(2))
    assert first == again and first[0] == first[1] != first[2] == first[3]

    Drawing.source = random.Random(0)
    episodes = play(trainer, n=3, indices=[0, 0])
    prompts = [trainer.collector.tokenizer.decode(x.tokens[: x.prompt_length]) for x in episodes]
    assert all(f"? {x.reward:.0f}<|im_end|>" in prompt for x, prompt in zip(episodes, prompts, strict=True))
    assert len({x.reward for x in episodes}) == len({tuple(x.completion) for x in episodes}) == 6


@pytest.mark.parametrize(
    ("method", "work", "message"),
    [
        ("reset", lambda: 1 / 0, r"Broken.reset raised ZeroDivisionError: .*test_episodes.py, line"),
        ("reset", lambda: {"board": 1}, "Broken.reset returned {'board': 1}"),
        ("reset", lambda: "x " * 2000, "max_prompt_length is 1,024"),
        ("step", lambda: ("next", 1.0), r"Broken.step returned \('next', 1.0\)"),
        ("step", lambda: (None, 1.0, False), "return the next message as text"),
        ("step", lambda: ("next", float("nan"), True), "a finite reward"),
    ],
)
def test_a_broken_environment_stops_the_run_and_leaves_the_engine_empty(method, work, message):
    broken = type("Broken", (Game,), {method: lambda *_, **__: work()})
    trainer = agent_trainer(factory=broken, model=talkative_model)
    with pytest.raises(RewardError, match=message):
        trainer.step()
    scheduler = trainer.collector.engine._fused._scheduler
    assert not trainer.collector.engine.has_work and not (scheduler and scheduler.paused)


def test_text_from_reset_must_leave_the_model_room_for_the_episode():
    wordy = type("Wordy", (Game,), {"reset": lambda *_, **__: "x " * 1000})
    with pytest.raises(RewardError, match="the model's 2,048 positions: have reset return less"):
        play(agent_trainer(factory=wordy, max_prompt_length=4000, max_completion_length=1500))


@pytest.mark.parametrize("is_async", [False, True])
def test_an_error_in_get_reward_names_the_users_line(is_async):
    async def get_reward(self):
        return 1 / 0

    broken = type("Broken", (Game,), {"get_reward": get_reward if is_async else torch.no_grad(lambda self: 1 / 0)})
    with pytest.raises(RewardError, match=r"ZeroDivisionError: .*test_episodes.py, line"):
        play(agent_trainer(factory=broken, model=talkative_model))


def test_each_line_that_raises_is_warned_of_once_and_the_models_own_mistakes_are_not(monkeypatch, capsys):
    async def check() -> None:
        """Check."""
        raise AssertionError

    turn = call("check") + call("add", a=1, b="x") + call("add", c=1) + call("absent")
    played(monkeypatch, [[turn, turn, "Done"]], n=2, tools=[check, add])
    first, second = (line for line in capsys.readouterr().err.splitlines() if "a call raised" in line)
    assert "AssertionError (test_episodes.py, line" in first and "TypeError" in second and "helpers.py" in second


def test_an_empty_first_message_is_warned_of(capsys):
    play(agent_trainer(rows=None, factory=Game, model=talkative_model), n=2)
    assert capsys.readouterr().err.count("the user's message is empty") == 1


def test_a_batch_reads_the_weights_once_though_it_rests_between_turns(monkeypatch):
    reads, read = [], WeightReader.read
    monkeypatch.setattr(WeightReader, "read", lambda *arguments: reads.append(1) or read(*arguments))
    trainer = agent_trainer(factory=Game, model=talkative_model)
    for batch in (1, 2):
        assert max(x.episode.turns for x in play(trainer, 1)) > 1
        assert len(reads) == batch


def undocumented(a: int):
    return a


def wants_environments(environments):
    return [0] * len(environments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tools": [undocumented]}, "the tool undocumented can't be described"),
        ({"tools": [add, add]}, "two tools are named add"),
        ({"tools": [3]}, "a tool must be a function"),
        ({"tools": ["add"]}, "There is no tool 'add'"),
        ({"tools": [add], "template": "smollm2"}, "has no tool calls.*drgrpo.Environment"),
        ({"tools": [add], "template": "llama3"}, "has no tool calls"),
        ({"tools": [add], "template": "qwen3_coder"}, "set its response_template"),
        ({"tools": [add], "chat_template": "never"}, "need a chat template"),
        ({"tools": [add], "overlap_rewards": True}, "overlap_rewards does not work"),
        ({"tools": [add], "rewards": wants_environments}, "needs a column 'environments'"),
        ({"tools": [add], "rows": None}, "there is no training data"),
        ({"tools": [add], "rows": [{"prompt": "<|im_start|>user\nHi<|im_end|>"}]}, "hold the chat template already"),
        ({"factory": Game()}, "must make environments"),
        ({"factory": dict}, "dict has no method reset"),
        ({"factory": drgrpo.Environment}, "can't make an environment.*step"),
        ({"factory": {"game": Game}, "rows": [ROWS[0] | {"environment": "chess"}]}, "has 'chess'"),
        ({"factory": Game, "rows": None, "max_steps": None}, "never runs out"),
    ],
)
def test_mistakes_are_refused_before_training(arguments, message):
    with pytest.raises(drgrpo.UsageError, match=message):
        agent_trainer(**arguments)
