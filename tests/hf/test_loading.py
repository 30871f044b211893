from pathlib import Path

from drgrpo.hf.loading import load_model
from tests.training import make_trainer, save_byte_model


def test_an_adapter_finds_its_base_from_another_directory(tmp_path, monkeypatch):
    base = save_byte_model(tmp_path / "base")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("base", "~/base"):
        monkeypatch.chdir(tmp_path)
        make_trainer(model=name, lora_rank=2).save_model("adapter")
        monkeypatch.chdir(tmp_path / "adapter")
        assert Path(load_model("~/adapter").name_or_path).samefile(base)
