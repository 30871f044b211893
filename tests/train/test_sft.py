import json
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM

from drgrpo.cli import main
from drgrpo.config import Config
from drgrpo.models.loading import load_model
from drgrpo.run.callbacks import Callback
from drgrpo.train.demonstrations import read_sft_job
from drgrpo.train.sft import SftTrainer
from drgrpo.utils.agreement import on_main
from drgrpo.utils.distributed import World
from tests.data.test_replies import IM_END, chat, tokenizer_of
from tests.training import assert_same_run, byte_model, final_weights, read_lines, without_usage, write_examples

# Pairs of chats share their first prompt, which the packed update then reads once.
CHATS = [{"messages": chat(f"Count {i // 2}", "x" * (i + 1), "More", f"{i}!")} for i in range(10)]
# As GSM8K's files have them.
PROBLEMS = [
    {
        "question": f"Ann has {i} boxes of 1,000. How many?",
        "answer": f"{i}*1000 = <<{i}*1000={i}000>>{i}000\n#### {i},000",
    }
    for i in range(1, 11)
]
SETTINGS = {"prompts_per_step": 3, "max_completion_length": 4, "eval_size": 2, "eval_samples": 0, "max_steps": 4}
SETTINGS |= {"learning_rate": 1e-3, "compile_layers": False, "dtype": "float32"}


def write_job(folder, rows=CHATS, template="qwen3", **settings):
    tokenizer = tokenizer_of(template, IM_END)
    tokenizer.save_pretrained(folder / "model")
    byte_model(eos_token_id=tokenizer.eos_token_id).save_pretrained(folder / "model")
    sources = {"model": str(folder / "model"), "train_data": str(write_examples(folder / "d.jsonl", rows))}
    settings = SETTINGS | sources | settings
    (folder / "job.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
    return settings


def train_in(folder, world=None, **others):
    """For `two_ranks.py`. Three chats split unevenly, and the one that is held out leaves a process with none."""
    settings = on_main(world or World(), lambda: write_job(folder, CHATS[::2], adam_epsilon=1e-3, eval_size=1))
    return SftTrainer(read_sft_job(Config(**settings | others, output_dir=folder / "run"))).train()["after"][
        "cross_entropy"
    ]


def drgrpo(*arguments):
    return main(list(map(str, arguments)))


def plain_cross_entropy(model, demonstrations):
    """transformers' own loss, on padded rows."""
    rows = [(torch.tensor(x.tokens), torch.tensor(x.sampled)) for each in demonstrations for x in each]
    ids = torch.nn.utils.rnn.pad_sequence([tokens for tokens, _ in rows], True, 2)
    labels = torch.nn.utils.rnn.pad_sequence([tokens.where(mask, -100) for tokens, mask in rows], True, -100)
    return model(input_ids=ids.to(model.device), labels=labels.to(model.device)).loss


@pytest.mark.parametrize(
    "settings",
    [
        {"template": "qwen2_5", "temperature": 0.5},
        {"micro_batch_tokens": 150, "gradient_checkpointing": True},
        {"implementation": "stock"},
        {"lora_rank": 2},
    ],
)
def test_the_gradient_is_plain_cross_entropys(tmp_path, settings):
    trainer = SftTrainer(read_sft_job(Config(**write_job(tmp_path, prompts_per_step=8, **settings))))
    trainer.step()  # A new adapter's first half has no gradient.
    trainer.save_model(tmp_path / "before")
    plain = load_model(str(tmp_path / "before")).to(trainer.model.device)
    metrics = trainer.step().metrics

    loss = plain_cross_entropy(plain, trainer.demonstrations)
    loss.backward()
    expected = {name: weight.grad for name, weight in plain.named_parameters() if weight.requires_grad}
    gradients = {name: master.grad for name, master in trainer.updater.optimizer.masters.items()}
    assert metrics["cross_entropy"] == pytest.approx(loss.item(), rel=1e-5)
    # AdamW leaves them clipped.
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
    assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-6)


class Interrupt(Callback):
    def on_step(self, metrics):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.skipif(torch.cuda.is_available(), reason="sums may round differently on a GPU")
@pytest.mark.parametrize("settings", [{"lr_scheduler_type": "cosine"}, {"lora_rank": 2}])
def test_resuming_is_exact(tmp_path, settings):
    settings, run = write_job(tmp_path, **settings), tmp_path / "run"
    assert drgrpo("sft", tmp_path / "job.toml", "--output-dir", tmp_path / "unbroken") == 0
    for _ in range(2):
        trainer = SftTrainer(read_sft_job(Config(**settings, output_dir=run, resume=True)))
        trainer._callbacks.append(Interrupt())
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
    assert len(read_lines(run / "metrics.jsonl")) == 2
    assert drgrpo("sft", "--resume", "--output-dir", run) == 0
    assert_same_run(run, tmp_path / "unbroken")
    assert without_usage(read_lines(run / "evaluations.jsonl")) == without_usage(
        read_lines(tmp_path / "unbroken/evaluations.jsonl")
    )


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2}])
def test_chats_are_evaluated_by_their_loss(tmp_path, capsys, lora):
    settings, run = write_job(tmp_path, **lora), tmp_path / "run"
    assert drgrpo("sft", tmp_path / "job.toml", "--output-dir", run) == 0
    before, after = (line["cross_entropy"] for line in read_lines(run / "evaluations.jsonl"))
    assert f"After:  loss {after:.4f}, on 2 prompts" in capsys.readouterr().out
    held_out = SftTrainer(read_sft_job(Config(**settings))).held_out
    assert after < before
    assert after == pytest.approx(plain_cross_entropy(load_model(str(run / "final")), held_out).item(), rel=1e-5)
    for weights in (run, run / "checkpoint-4"):
        assert drgrpo("eval", weights, "--json") == 0
        assert json.loads(capsys.readouterr().out)["cross_entropy"] == pytest.approx(after, rel=1e-5)
    assert drgrpo("report", run, "--output", tmp_path / "table.md") == 0
    table = (tmp_path / "table.md").read_text()
    assert f"{after:.4f}" in table and "Accuracy" not in table


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2}])
def test_solutions_are_learned_and_the_model_goes_into_train(tmp_path, capsys, lora):
    write_job(tmp_path, PROBLEMS, **lora)
    warm, trained = tmp_path / "warm", tmp_path / "trained"
    assert drgrpo("sft", tmp_path / "job.toml", "--output-dir", warm) == 0
    evaluation = read_lines(warm / "evaluations.jsonl")[-1]
    assert evaluation["verifier"] == "math_answer" and evaluation["cross_entropy"] > 0
    assert drgrpo("eval", warm, "--completions", tmp_path / "again.jsonl") == 0
    greedy = [line["completions"] for line in read_lines(warm / "eval_completions.jsonl")[-2:]]
    assert [line["completions"] for line in read_lines(tmp_path / "again.jsonl")] == greedy

    arguments = ["--model", warm / "final", "--lora-rank", "none", "--reward", "tests.training:even_share"]
    arguments += ["--max-steps", 1, "--learning-rate", 1e-5, "--output-dir", trained]
    assert drgrpo("train", tmp_path / "job.toml", *arguments) == 0
    start, end = final_weights(warm), final_weights(trained)
    torch.testing.assert_close(end, start, atol=1.1e-5, rtol=0)
    assert not all(end[name].equal(start[name]) for name in start)
    assert ("adapter_config.json" in {path.name for path in (trained / "final").iterdir()}) == bool(lora)

    capsys.readouterr()
    assert drgrpo("train", "--resume", "--output-dir", warm, "--max-steps", 5) == 2
    assert "is of `drgrpo sft`" in capsys.readouterr().err
    assert drgrpo("sft", "--resume", "--output-dir", trained) == 2
    assert "is of `drgrpo train`" in capsys.readouterr().err
    if not lora:
        assert drgrpo("report", warm, trained, "--output", tmp_path / "page.html") == 0
        assert 'alt="Training loss' in (tmp_path / "page.html").read_text()
        assert AutoModelForCausalLM.from_pretrained(warm / "final").dtype == torch.float32


def test_an_environment_judges_the_warm_model_on_its_own_problems(tmp_path, capsys):
    write_job(tmp_path, PROBLEMS, max_steps=1)
    assert drgrpo("sft", tmp_path / "job.toml", "--output-dir", tmp_path / "warm") == 0
    flags = ["--limit", 3, "--max-completion-length", 2, "--json"]
    capsys.readouterr()
    assert drgrpo("eval", "calculator", "--model", tmp_path / "warm/final", *flags) == 0
    record = json.loads(capsys.readouterr().out)
    assert (record["prompts"], list(record["greedy_rewards"])) == (3, ["Calculator"])


def test_other_replies_do_not_resume(tmp_path, capsys):
    write_job(tmp_path, max_steps=1)
    assert drgrpo("sft", tmp_path / "job.toml", "--output-dir", tmp_path / "run") == 0
    write_examples(tmp_path / "d.jsonl", [{"messages": row["messages"][:2]} for row in CHATS])
    assert drgrpo("sft", "--resume", "--output-dir", tmp_path / "run") == 2
    assert "had other replies" in capsys.readouterr().err


@pytest.mark.parametrize(("flags", "rate"), [([], 2e-5), (["--lora-rank", 2], 2e-4), (["--learning-rate", 1e-6], 1e-6)])
def test_defaults_are_one_pass_at_sfts_own_rate(tmp_path, capsys, flags, rate):
    settings = write_job(tmp_path, [{"prompt": "q", "completion": "x" * 20 * i + "y"} for i in range(9)])
    sources = ["--model", settings["model"], "--train-data", settings["train_data"], "--no-compile-layers"]
    limits = ["--max-prompt-length", 60, "--max-completion-length", 100, "--prompts-per-step", 2]
    assert drgrpo("sft", *sources, *limits, *flags, "--output-dir", tmp_path / "run") == 0
    assert [line["learning_rate"] for line in read_lines(tmp_path / "run/metrics.jsonl")] == [rate] * 3
    assert "4 of 9 training examples are longer" in capsys.readouterr().err


def test_what_sft_can_not_use_is_refused_by_name(tmp_path, capsys):
    write_job(tmp_path, beta=0.1)
    assert drgrpo("sft", tmp_path / "job.toml") == drgrpo("sft", "--num-generations", 4) == 2
    write_job(tmp_path, reward=["math_answer"])
    assert drgrpo("sft", tmp_path / "job.toml") == 2
    errors = capsys.readouterr().err
    assert all(x in errors for x in ("no use for beta", "no use for --num-generations", "needs a column 'answer'"))


def test_rows_with_tools_are_shown_with_them_and_not_judged_without(tmp_path, capsys):
    write_job(tmp_path, [row | {"tools": [{"name": "its schema"}]} for row in PROBLEMS], "qwen2_5", max_steps=1)
    byte_model(max_position_embeddings=1024).save_pretrained(tmp_path / "model")
    assert drgrpo("sft", tmp_path / "job.toml", "--output-dir", tmp_path / "run") == 0
    output = capsys.readouterr()
    assert "its schema" in output.out and "by loss alone. The rows list tools" in output.err
    assert read_lines(tmp_path / "run" / "evaluations.jsonl")[-1]["greedy_accuracy"] is None
    assert drgrpo("sft", tmp_path / "job.toml", "--output-dir", tmp_path / "other", "--reward", "math_answer") == 2
    assert "--tools" in capsys.readouterr().err
