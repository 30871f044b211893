import json
from dataclasses import replace

import pytest

from drgrpo.cli import main
from drgrpo.config import Config
from drgrpo.data import count_overlap, gym, gym_process, load_examples
from drgrpo.rewards import Rewards
from drgrpo.train.arguments import read_eval_job, read_job
from drgrpo.utils.errors import UsageError
from tests.training import read_lines, save_byte_model, write_examples

# Numbers, words, grids, lists, JSON and formulas, and metadata that JSON can't hold.
TASKS = """
    basic_arithmetic base_conversion bf binary_matrix chain_sum countdown decimal_arithmetic family_relationships
    fraction_simplification gsm_symbolic jugs knights_knaves letter_jumble mini_sudoku n_queens number_sorting
    polynomial_multiplication simple_integration spell_backward spiral_matrix string_insertion tower_of_hanoi
"""


def scores(examples, replies):
    return Rewards("gym_score").score(examples, replies, [[0]] * len(replies)).total


@pytest.mark.parametrize("task", TASKS.split())
def test_a_tasks_answer_is_right_and_code_is_not_run(task, tmp_path):
    examples = load_examples(f"gym:{task}:size=2")
    assert scores(examples, [f"So:\n<answer>\n{x['answer']}\n</answer>" for x in examples]) == [1, 1]
    assert scores(examples, [x["answer"] for x in examples]) == [1, 1]
    # The buffer's size keeps a number in the path from being the reply's last, which may be the answer.
    code = f"open('{tmp_path / 'ran'}', 'w', 98765)"
    assert scores(examples, ["I don't know.", f"<answer>{code}</answer>"]) == [0, 0]
    assert not (tmp_path / "ran").exists()


def test_a_task_with_many_answers_accepts_any():
    (colouring,) = load_examples("gym:graph_color:size=1")
    assert colouring["answer"] is None
    assert scores([colouring] * 2, [json.dumps(colouring["metadata"]["possible_answer"]), "{}"]) == [1, 0]
    (countdown,), (integral,) = load_examples("gym:countdown:size=1"), load_examples("gym:simple_integration:size=1")
    assert scores([countdown, integral], [f"({countdown['answer']})", f"{integral['answer']} + sin(2.5)"]) == [1, 1]
    (board,) = load_examples("gym:n_queens:size=1,min_remove=8,max_remove=8")
    other = next(answer for answer in board["metadata"]["valid_answers"] if answer != board["answer"])
    assert scores([board], [other]) == [1]
    (numbers,) = load_examples("gym:number_sorting:size=1")
    assert scores([numbers] * 2, [numbers["answer"].replace("'", quote) for quote in ('"', "")]) == [1, 1]


@pytest.mark.parametrize(
    ("task", "reply", "score"),
    [
        ("chain_sum", "I add them and get {}.", 1),
        ("chain_sum", r"It is $\boxed{{{}}}$", 1),
        ("chain_sum", "It is {} or 3.", 0),
        ("chain_sum", "<answer>{}7</answer>", 0),  # Its scorer gives this most of a point.
        ("chain_sum", "<answer>3</answer> The answer is {}.", 0),
        ("chain_sum", "<think>The answer is {}.", 0),
        ("spell_backward", "The answer is **{}**.", 1),
        ("spell_backward", "Backward, it reads:\n{}", 1),
        ("spell_backward", "{}s", 0),
        ("mini_sudoku", "Let me see.\nFinal answer:\n{}\n", 1),
    ],
)
def test_form_is_judged_leniently_and_partial_credit_is_none(task, reply, score):
    (example,) = load_examples(f"gym:{task}:size=1")
    assert scores([example], [reply.format(example["answer"])]) == [score]


def test_held_out_problems_are_others_even_where_a_task_has_few(caplog):
    source = "gym:chain_sum:min_terms=2,max_terms=2,max_digits=1,size=200"
    train, test = load_examples(source), load_examples(f"{source}:test")
    assert count_overlap(train, test) == 0
    assert 100 < len(train) == len({x["prompt"] for x in train}) < 200 and 30 < len(test) < 70
    assert "gave only" in caplog.text
    assert {x["metadata"]["num_terms"] for x in train} == {2}


def test_the_test_split_shares_no_seed_with_any_training_split():
    assert gym._SEEDS["train"] + gym._DRAWS_A_PROBLEM["train"] * 10**7 + 100 < gym._SEEDS["test"] < 2**32 - 10**4
    with pytest.raises(UsageError, match="over the limit"):
        load_examples(f"gym:chain_sum:size={10**7 + 1}")


def test_a_scorer_that_hangs_is_ended_and_problems_stay_the_same(monkeypatch, caplog):
    before = load_examples("gym:ransom_note:size=8")  # They depend on the order of a set.
    (example,) = load_examples("gym:countdown:size=1")
    with monkeypatch.context() as patch:
        patch.setattr(gym, "SCORING_SECONDS", 0.2)
        replies = [example["answer"], "9**9**9", example["answer"], "9**9**9", "1"]
        assert scores([example] * 5, replies) == [1, 0, 1, 0, 0]
    assert caplog.text.count("counts as wrong") == 2
    assert load_examples("gym:ransom_note:size=8") == before


def test_a_batch_may_be_larger_than_a_pipe_holds():
    examples = list(load_examples("gym:chain_sum:size=3000"))
    replies = [example["answer"] + "1" * (row % 2) for row, example in enumerate(examples)]
    assert scores(examples * 2, replies * 2) == [1, 0] * 3000


def test_a_scorer_that_accepts_anything_is_warned_of(caplog):
    load_examples("gym:game_of_life_halting:size=8")
    assert "gives 1 to nonsense" in caplog.text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("gym:chain_sums", "did you mean 'chain_sum'"),
        ("gym:chain_sum:dev", "no split 'dev'"),
        ("gym:chain_sum:max_term=3", "did you mean 'max_terms'"),
        ("gym:chain_sum:seed=3", "no setting 'seed'"),
        ("gym:chain_sum:size=0", "size must be"),
        ("gym:chain_sum:max_terms=print(1)", "Cannot read the settings"),
        ("gym:chain_sum:max_terms=1", "max_terms must be >= min_terms"),
    ],
)
def test_mistakes_are_named(source, message):
    with pytest.raises(UsageError, match=message):
        load_examples(source)


def test_without_the_extra_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(gym_process, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"drgrpo\[gym\]"):
        gym_process._Process().call(1, "tasks")


def test_a_reward_that_is_given_stays():
    config = Config(model="m", train_data="gym:chain_sum:size=2")
    chosen = replace(config, reward=["math_answer"], eval_data=config.train_data)
    for job in (read_job(config, reward_funcs="math_answer"), read_job(chosen), read_eval_job(chosen)):
        assert job.rewards.names == ["math_answer"]
    assert any("not the task's own scorer" in note for note in read_job(chosen).examples.notes)
    assert read_job(replace(config, environment="drgrpo.agents.calculator:Calculator")).rewards.names == ["Calculator"]


@pytest.mark.parametrize("command", ["train", "sft"])
def test_a_run_uses_the_scorer_and_the_test_split(tmp_path, capsys, command):
    source, run = "gym:chain_sum:size=4", str(tmp_path / "run")
    arguments = ["--model", str(save_byte_model(tmp_path / "model")), "--train-data", source, "--output-dir", run]
    limits = ["--max-steps", "1", "--max-completion-length", "3", "--eval-samples", "0", "--no-compile-layers"]
    assert main([command, *arguments, *limits, "--prompts-per-step", "2"]) == 0
    assert main([command, "--resume", "--output-dir", run, "--max-steps", "2"]) == 0
    held_out = [line["prompt"] for line in read_lines(tmp_path / "run/eval_completions.jsonl")[:4]]
    assert held_out == [example["prompt"] for example in load_examples(source, split="test")]
    for subject in ([run], [*arguments[:2], "--eval-data", source, *limits[2:6]]):
        capsys.readouterr()
        assert main(["eval", *subject, "--json"]) == 0
        record = json.loads(capsys.readouterr().out)
        assert (record["verifier"], record["prompts"], record["pass_fail"]) == ("gym_score", 4, True)
    assert main(["eval", run, "--eval-data", str(write_examples(tmp_path / "d.jsonl")), "--limit", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["verifier"] == "math_answer"


@pytest.mark.parametrize("kind", ["gym", "folder"])
def test_a_source_that_names_its_training_split_leaves_the_test_split_alone(tmp_path, kind):
    source = "gym:chain_sum:size=20"
    if kind == "folder":
        for split in ("train", "test"):
            rows = [{key: row[key] for key in ("prompt", "answer")} for row in load_examples(source, split=split)]
            (tmp_path / f"{split}.json").write_text(json.dumps(rows))
        source = str(tmp_path)
    job = read_job(Config(model="unread", train_data=f"{source}:train", eval_size=5))
    train, held_out = ({row["prompt"] for row in side} for side in (job.examples.train, job.examples.eval))
    assert (len(train), len(held_out)) == (15, 5)
    assert train | held_out == {row["prompt"] for row in load_examples(source, split="train")}
