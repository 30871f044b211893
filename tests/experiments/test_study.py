from dataclasses import replace

import pytest

from drgrpo.experiments.study import STUDIES, Study, Trial
from drgrpo.experiments.study_state import StudyState
from drgrpo.utils.errors import UsageError
from tests.experiments.folders import SETTINGS

STUDY = Study(settings=SETTINGS, variants={"a": {}, "b": {"loss_type": "grpo"}})
SHIPPED = "implementations objectives objectives-cpu samplers samplers-arithmetic samplers-gsm8k samplers-sums teacher"


@pytest.mark.parametrize("name", SHIPPED.split())
def test_a_shipped_study_varies_one_setting_over_three_seeds(name):
    study = Study.read(name)
    assert len({key for changes in study.variants.values() for key in changes}) == 1
    assert len(study.trials) == 3 * len(study.variants)
    assert not list(study.warnings())
    assert name in STUDIES


def test_flags_override_settings_which_override_the_recipe():
    config = Study.read("objectives-cpu").config(Trial("grpo", 2))
    assert (config.max_steps, config.max_minutes, config.learning_rate, config.seed) == (None, None, 2e-5, 2)
    study = Study.read("objectives", {"max_minutes": 3.0, "model": "mine", "loss_type": "dapo"}, seeds=[7])
    config = study.config(study.trials[0])
    assert (config.max_minutes, config.max_sampled_tokens, config.seed, config.loss_type) == (3, None, 7, "grpo")
    assert not study.apprentice


def test_an_environment_needs_no_data():
    study = replace(STUDY, settings=SETTINGS | {"train_data": None, "environment": "game.py:Game"})
    assert study.config(study.trials[0]).environment == "game.py:Game"


def test_changing_implementation_and_objective_together_is_warned_of():
    variants = {"a": {}, "b": {"implementation": "stock"}, "c": {"implementation": "stock", "scale_rewards": True}}
    (warning,) = replace(STUDY, variants=variants).warnings()
    assert warning.startswith("c differs from a in both implementation and objective (scale_rewards)")


@pytest.mark.parametrize(
    "key", ["model", "eval_data", "split_seed", "reward", "temperature", "max_minutes", "seed", "environment"]
)
def test_a_variant_cannot_change_what_is_frozen(key):
    with pytest.raises(UsageError, match=f"variant b sets {key}, but all variants share"):
        replace(STUDY, variants={"a": {}, "b": {key: 1}})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seeds": [1, 1]}, "different whole numbers"),
        ({"seeds": 3}, "a list"),
        ({"target_accuracy": 60}, "at most 1"),
        ({"settings": SETTINGS | {"max_minutes": None}}, "one budget"),
        ({"settings": SETTINGS | {"max_sampled_tokens": 9}}, "one budget"),
        ({"settings": SETTINGS | {"max_steps": 9}}, "sets max_steps itself"),
        ({"settings": SETTINGS | {"eval_size": 0}}, "held-out"),
        ({"variants": {"a": {}}}, "at least two"),
        ({"variants": {"a": {}, "../b": {}}}, "names a folder"),
        ({"variants": {"a": {}, "b": 1}}, r"\[variants.b\]"),
        ({"variants": {"a": {}, "b": {"los_type": "grpo"}}}, "variant b: .* did you mean loss_type"),
    ],
)
def test_a_mistake_is_refused(change, message):
    with pytest.raises(UsageError, match=message):
        replace(STUDY, **change)


def test_a_misspelt_key_or_name_gets_the_near_one(tmp_path):
    (tmp_path / "study.toml").write_text("seed = [1]")
    with pytest.raises(UsageError, match="did you mean seeds"):
        Study.read(str(tmp_path / "study.toml"))
    with pytest.raises(UsageError, match="did you mean samplers"):
        Study.read("sampler")


def test_a_study_under_way_may_grow_but_not_change(tmp_path):
    StudyState(tmp_path, STUDY).write()
    state = StudyState.read(tmp_path)
    for trial in STUDY.trials:
        (tmp_path / trial.name).mkdir()
    with pytest.raises(UsageError, match=r"max_minutes = 1\.0 for a, not 2\.0"):
        state.adopt(replace(STUDY, settings=SETTINGS | {"max_minutes": 2}))
    with pytest.raises(UsageError, match="has a-seed2"):
        state.adopt(replace(STUDY, seeds=[0, 1]))
    state.adopt(replace(STUDY, seeds=[0, 1, 2, 3], variants=STUDY.variants | {"c": {}}))
    assert len(state.study.trials) == 12
