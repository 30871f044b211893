import dataclasses
import re

import pytest
import torch
from datasets import Dataset
from transformers import AutoConfig

from drgrpo import UsageError
from tests.training import ROOT
from tests.trl.helpers import ARGS, ROWS, GRPOConfig, GRPOTrainer, build, spread, trl, weights

from drgrpo.trl import fields, settings  # isort: skip  # It needs TRL, without which the helpers skip this file.

NAMES = [field.name for field in dataclasses.fields(GRPOConfig)]


def test_the_config_is_trls_own():
    assert GRPOConfig is trl.GRPOConfig


def test_each_field_has_exactly_one_fate():
    fates = [*fields.SAME, *fields.TRANSLATED, *fields.FOLLOWED, *fields.WITHOUT_BEARING, *fields.REFUSED]
    assert len(fates) == len(set(fates)) and set(NAMES) <= set(fates)


def test_each_field_is_refused_when_set_only_if_it_is_listed_so(model, tmp_path):
    args, architecture = GRPOConfig(tmp_path, **ARGS), AutoConfig.from_pretrained(model)
    plain = settings.to_config(args, architecture, [])
    for name in (name for name in NAMES if name in (*fields.REFUSED, *fields.WITHOUT_BEARING)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(args, name, 0.123)
            if name in fields.REFUSED:
                with pytest.raises(UsageError, match=re.escape(f"- {name}=0.123: {fields.REFUSED[name]}")):
                    settings.to_config(args, architecture, [])
            else:
                assert settings.to_config(args, architecture, []) == plain


def test_the_page_names_every_refused_field():
    page = (ROOT / "docs/trl.md").read_text()
    assert set(fields.REFUSED) <= set(re.findall(r"`(\w+)", page))


def test_one_error_lists_every_refusal_before_anything_is_written(model, tmp_path):
    class Custom(GRPOTrainer):
        def compute_loss(self): ...

        def log(self, logs): ...

    arguments = {"rollout_func": print}
    args = {"loss_type": "sapo", "optim": "sgd", "entropy_coef": 0.1, "off_policy_mask_threshold": 0.0}
    args |= {"generation_kwargs": {"num_beams": 2}, "max_completion_length": None, "router_aux_loss_coef": 0.1}
    with pytest.raises(UsageError) as refusal:
        build(model, tmp_path / "out", trainer=Custom, arguments=arguments, **args)
    named = re.findall(r"^- ([\w.]+)", str(refusal.value), re.MULTILINE)
    assert sorted(named) == sorted([*arguments, *args, "Custom.compute_loss"])
    assert not (tmp_path / "out").exists()


def test_what_popular_scripts_set_is_accepted(model, tmp_path, capsys):
    @dataclasses.dataclass
    class ScriptsOwn(GRPOConfig):
        system_prompt: str = ""

    popular = {"optim": "paged_adamw_8bit", "bf16": True, "use_vllm": True, "vllm_gpu_memory_utilization": 0.5}
    popular |= {"model_init_kwargs": {"torch_dtype": "bfloat16", "attn_implementation": "flash_attention_2"}}
    popular |= {"report_to": "tensorboard", "run_name": "a", "log_on_each_node": False, "warmup_steps": 0.5}
    popular |= {"top_k": -1, "min_p": 0.1, "vllm_importance_sampling_correction": False, "system_prompt": "Hello"}
    popular |= {"generation_kwargs": {"top_p": 0.9, "stop_strings": ["</answer>"]}, "dataloader_num_workers": 2}
    trainer = GRPOTrainer(model, spread, ScriptsOwn(str(tmp_path), **ARGS | popular), Dataset.from_list(ROWS))
    before, config = weights(trainer), trainer._loop.config
    trainer.train()
    assert (config.top_k, config.top_p, config.min_p, config.warmup_steps) == (0, 0.9, 0.1, 2)
    assert config.stop_strings == ("</answer>",) and trainer.model.dtype == torch.bfloat16
    assert any(not before[name].equal(value) for name, value in weights(trainer).items())
    assert list(tmp_path.glob("runs/*/events.out.tfevents*"))
    assert "runs as AdamW with float32 moments" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "args", "cause"),
    [
        (ROWS[:1], {"per_device_train_batch_size": 8}, "takes 2 prompts, and the dataset has 1"),
        ([{"question": "a"}], {}, "no column named prompt"),
        ([{"prompt": "a", "image": "cat.png"}], {}, "has images"),
        (Dataset.from_list(ROWS).to_iterable_dataset(), {"max_steps": -1}, "set max_steps"),
        (ROWS, {"arguments": {"eval_dataset": Dataset.from_list([{"text": "a"}])}}, "no column named prompt"),
        (ROWS, {"rewards": lambda completions, gold, **_: []}, "needs a column 'gold'"),
    ],
)
def test_bad_data_is_reported_when_the_trainer_is_built(model, tmp_path, rows, args, cause):
    with pytest.raises(UsageError, match=cause):
        build(model, tmp_path, rows=rows, **args)


def test_a_change_that_would_do_nothing_is_refused(model, tmp_path):
    trainer = build(model, tmp_path)
    with pytest.raises(UsageError, match="beta is fixed"):
        trainer.beta = 0.1
    trainer.args.learning_rate, trainer.train_dataset = 0.5, Dataset.from_list(ROWS)
    with pytest.raises(UsageError, match="learning_rate, train_dataset changed"):
        trainer.train()
