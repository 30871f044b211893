"""Episodes in whole runs and in the commands."""

import json
import os
import random
import signal
import threading

import pytest

import drgrpo
from drgrpo.agents.calculator import Calculator, calculate
from drgrpo.cli import main
from drgrpo.experiments.description import describe
from drgrpo.experiments.probe import probe
from drgrpo.experiments.results import read_results
from drgrpo.train.evaluation import evaluate
from tests.agents.helpers import (
    ROWS,
    Game,
    add,
    agent_trainer,
    call,
    chat_model,
    chat_tokenizer,
    dictate,
    on_the_cpu,  # noqa: F401
    talkative_model,
)
from tests.training import SETTINGS, TIMINGS, assert_same_run, read_lines, write_examples

GAME = "tests.agents.helpers:Game"
SHORT = {"max_completion_length": 80, "prompts_per_step": 2, "num_generations": 2, "eval_size": 2, "max_steps": 2}


def write_job(folder, template="smollm2", model=talkative_model, **settings):
    tokenizer = chat_tokenizer(template)
    model(tokenizer).save_pretrained(folder / "model"), tokenizer.save_pretrained(folder / "model")
    settings = SETTINGS | SHORT | {"model": str(folder / "model")} | settings
    (folder / "job.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
    return str(folder / "job.toml")


def test_a_run_stopped_inside_a_call_resumes_to_the_unbroken_one(tmp_path, monkeypatch):
    steps_until_stopped, ended = [-1], threading.Event()

    class Stopping(Game):
        def step(self, reply):
            steps_until_stopped[0] -= 1
            if not steps_until_stopped[0]:
                os.kill(os.getpid(), signal.SIGINT)
                ended.wait()
            return super().step(reply)

    def train(name, **settings):
        arguments = {"factory": Stopping, "rewards": None, "model": talkative_model, "lora_rank": 2}
        agent_trainer("smollm2", output_dir=tmp_path / name, **arguments | SHORT | {"eval_size": 0} | settings).train()

    train("whole")
    steps_until_stopped[0] = 13  # The first call of the second step.
    with pytest.raises(KeyboardInterrupt):
        train("broken")
    assert (tmp_path / "broken" / "checkpoint-1").is_dir()
    with pytest.raises(drgrpo.UsageError, match=r"had other tools or environments \(Stopping\)"):
        train("broken", resume=True, factory=Game)
    train("broken", resume=True)
    # Who shares a batch depends on the threads' timing, and that shows in the last digit of the engine's sums.
    rounded = {f"sampling/sampling_logp_difference/{statistic}" for statistic in ("mean", "max")}
    monkeypatch.setattr("tests.training.TIMINGS", TIMINGS | rounded)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    ended.set()


def test_the_commands_play_an_environment_that_has_no_data(tmp_path, capsys):
    job, run = write_job(tmp_path), tmp_path / "run"
    assert (
        main(["train", job, "--environment", GAME, "--max-tool-calling-iterations", "1", "--output-dir", str(run)]) == 0
    )
    assert "turns 2.0 | calls 2.0 | failed 0%" in capsys.readouterr().out
    line, last = read_lines(run / "metrics.jsonl")[0], read_lines(run / "evaluations.jsonl")[-1]
    assert line["reward"] == line["rewards/Game/mean"] > 0 and line["turns/unfinished_ratio"] == 1

    assert main(["eval", str(run), "--json"]) == 0
    again = json.loads(capsys.readouterr().out)
    assert all(again[key] == last[key] for key in ("prompts", "sampled_reward", "greedy_episodes"))
    assert main(["probe", job, "--environment", GAME, "--limit", "2", "--group-sizes", "2", "--max-steps", "none"]) == 0
    assert "2 left" in capsys.readouterr().out

    data = write_examples(tmp_path / "d.jsonl")
    assert main(["eval", job, "--model", str(run), "--eval-data", str(data), "--json"]) == 0
    plain = json.loads(capsys.readouterr().out)
    assert list(plain["greedy_rewards"]) == ["math_answer"] and "greedy_episodes" not in plain
    assert ("Evaluation data", ["made up by the environment, 2 episodes"]) in describe(read_results([run])).facts
    assert main(["train", job, "--environment", GAME, "--prompt-sampler", "curriculum"]) == 2
    assert "curriculum chooses among rows" in capsys.readouterr().err


class Wordy(Game):
    def reset(self):
        super().reset()
        return "x " * 100


def test_a_run_that_a_long_reset_stopped_resumes_under_a_higher_limit(tmp_path, capsys):
    job = write_job(tmp_path, environment=f"{__name__}:Wordy", max_prompt_length=100, max_steps=1)
    assert main(["train", job, "--output-dir", str(tmp_path / "run")]) == 2
    assert "max_prompt_length is 100: raise it" in capsys.readouterr().err
    assert main(["train", "--resume", "--output-dir", str(tmp_path / "run"), "--max-prompt-length", "400"]) == 0


class Lottery(drgrpo.Environment):
    """Whether an episode pays is settled before it begins."""

    def reset(self):
        self.ticket = random.randrange(10**6)
        return f"Ticket {self.ticket}"

    def step(self, reply):
        return None, self.ticket % 2, True


def lottery(**settings):
    return agent_trainer(factory=Lottery, rewards=None, rows=None, max_completion_length=1, **settings)


def test_the_probe_pools_the_samples_of_one_problem_and_shows_it():
    found = probe(lottery(), limit=8)
    assert 0 < found.sampled_accuracy < 1
    assert found.advice[0].action in ("warm_start", "harder_prompts")
    assert found.samples[0]["prompt"][-1]["content"] in found.model_sees and "Ticket" in found.model_sees
    assert "Sampled episodes: 1.0 turns" in "\n".join(found.lines())


def test_split_seed_chooses_the_problems_that_are_held_out():
    def problems(**seeds):
        trainer = lottery(eval_size=2, eval_samples=0, **seeds)
        return [x.completions[0].episode.prompt for x in evaluate(trainer.collector, trainer.splits.eval).greedy]

    assert problems(seed=0) == problems(seed=1, split_seed=0) != problems(seed=1)


def test_a_factory_of_several_classes_would_leave_episodes_unpaid():
    classes = iter([Game, Lottery])
    with pytest.raises(drgrpo.UsageError, match="the classes Game and Lottery"):
        agent_trainer(factory=lambda: next(classes)()).step()


def test_calls_are_saved_and_reported_as_text(tmp_path, capsys, monkeypatch):
    (tmp_path / "tools.py").write_text('def page() -> str:\n    """Fetch."""\n    return "<script>x</script>"\n')
    data = write_examples(tmp_path / "rows.jsonl", [{"question": "Which?", "answer": "7"}])
    job, run = (
        write_job(tmp_path, "qwen2_5", chat_model, train_data=str(data), eval_size=0, max_steps=1),
        tmp_path / "run",
    )
    dictate(monkeypatch, chat_tokenizer(), [[call("page"), "#### 7"], [call("nothing"), "#### 8"]])
    tools = ["--tools", f"{tmp_path}/tools.py:page"]
    assert main(["train", job, *tools, "--max-completion-length", "200", "--output-dir", str(run)]) == 0
    [line], right = read_lines(run / "metrics.jsonl"), read_lines(run / "completions.jsonl")[0]["completions"][0]
    assert (line["reward"], line["tools/call_frequency"], line["tools/failure_frequency"]) == (0.5, 1, 0.5)
    assert [message["role"] for message in right["messages"]] == ["assistant", "tool", "assistant"]

    assert main(["report", str(run), "--output", str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text()
    assert "<b>calls</b> page" in page and "&lt;script&gt;x" in page and "<script" not in page
    assert "Calls that failed" in page


def test_eval_asks_for_tools_that_the_run_was_given_as_objects(tmp_path, capsys):
    agent_trainer(tools=[add], output_dir=tmp_path, max_steps=1, max_completion_length=2).train()
    assert main(["eval", str(tmp_path)]) == 2
    assert "does not keep the code of add: give --tools" in capsys.readouterr().err


def test_a_chosen_reward_stays_beside_the_environments_own():
    rows = [row | {"answer": "1"} for row in ROWS]
    for given, names in [({}, ["Game"]), ({"reward": ["math_answer"]}, ["math_answer", "Game"])]:
        assert agent_trainer(factory=Game, rewards=None, rows=rows, **given).collector.rewards.names == names


def test_rows_that_differ_only_beside_the_prompt_are_held_out(capsys):
    splits = agent_trainer(factory=Game, rows=[{"level": level} for level in range(6)], eval_size=2).splits
    levels = [[example["level"] for example in side.examples] for side in (splits.train, splits.eval)]
    assert len(levels[1]) == 2 and sorted(levels[0] + levels[1]) == list(range(6))
    assert "also occur" not in capsys.readouterr().err


def test_a_run_warns_when_every_call_fails(tmp_path, capsys):
    broken = type("Broken", (Game,), {"step": lambda self, reply: self.typo})
    settings = SHORT | {"eval_size": 0, "max_steps": 1, "max_completion_length": 200, "max_tool_calling_iterations": 1}
    agent_trainer(factory=broken, model=talkative_model, output_dir=tmp_path, **settings).train()
    assert "typo" in capsys.readouterr().err.partition("every call failed")[2]


def test_the_calculator_pays_for_its_own_result():
    environment = Calculator()
    assert "?" in environment.reset()
    assert environment.step("So <calc>(1,200 - 200) * -3 / 8</calc>") == ("Result: -375", 0, False)
    assert environment.step(f"The answer is {environment.answer}.") == (None, 1, True)
    assert environment.step(f"The answer is {environment.answer}1.") == (None, 0, True)
    for text in ("__import__('os')", "9 ** 9", "1 / 0", "1 +", "1e999", "1+" * 60 + "1"):
        with pytest.raises(ValueError):
            calculate(text)
