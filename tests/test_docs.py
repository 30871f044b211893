"""Runs the examples of the README and of docs/: a page's fenced blocks in order, in one folder and one namespace.

- A `python` block is executed. If it has `...` for an argument it is a sketch, and is only compiled.
- In a `sh` block each `drgrpo` command is run and must succeed, also one under `torchrun` (as one process). Other
  commands are passed over, as are `drgrpo doctor` and synopses, which have [BRACKETS].
- A block is a file for later blocks if it follows `<!-- file: NAME -->`, or if its first line is `# NAME.ext`.
- A `toml` block that is not a file must be valid settings.
- A block that follows `<!-- not run: REASON -->` is passed over.

Every page starts with `name` (a model's) and `inputs` (a tokenized batch) defined, and with `train.jsonl` and
`test.jsonl` in its folder. There, `MODELS`, `TOOL_MODEL` and `openai/gsm8k` are folders of tiny stand-ins, "cuda" is
the CPU if there is no GPU, and runs are cut short.
"""

import ast
import re
import shlex
import tomllib
from dataclasses import fields
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch

from bench import chart
from drgrpo.cli import main
from drgrpo.config import Config
from drgrpo.experiments.toy_model import byte_tokenizer
from tests.training import ROOT, byte_model, write_examples

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODELS = ["Qwen/Qwen2.5-0.5B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
TOOL_MODEL = "Qwen/Qwen3-0.6B"
TOOL_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LIMITS = {"max_steps": 2, "max_completion_length": 4, "eval_size": 4, "prompts_per_step": 2}
BLOCK = re.compile(r"^(?:<!-- (?P<note>[^\n]*) -->\n+)?```(?P<language>\w*)\n(?P<text>.*?)^```$", re.M | re.S)
CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: train.jsonl}, {split: test, path: test.jsonl}]
---
"""


@pytest.fixture
def namespace(tmp_path, monkeypatch, forked_workers):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    for name in MODELS:
        byte_model().save_pretrained(name)
        tokenizer.save_pretrained(name)
    byte_model(max_position_embeddings=2048).save_pretrained(TOOL_MODEL)
    tokenizer.chat_template = TOOL_TEMPLATE
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_end|>"]})
    tokenizer.save_pretrained(TOOL_MODEL)
    rows = [{"question": f"What is {i} + 1?", "answer": f"#### {i + 1}"} for i in range(30)]
    for folder in (tmp_path, tmp_path / "openai/gsm8k"):
        write_examples(folder / "train.jsonl", rows[:24])
        write_examples(folder / "test.jsonl", rows[24:])
    Path("openai/gsm8k/README.md").write_text(CARD)

    check = Config.__post_init__

    def check_and_cut_short(config):
        check(config)
        for key, limit in (LIMITS | {"compile_layers": False}).items():
            value = getattr(config, key)
            object.__setattr__(config, key, limit if value is None else min(value, limit))

    monkeypatch.setattr(Config, "__post_init__", check_and_cut_short)
    return {"name": MODELS[0], "inputs": tokenizer(["What is 1 + 1?"], return_tensors="pt").to(DEVICE)}


def run_python(text, namespace, page):
    tree = ast.parse(text.replace('"cuda"', f'"{DEVICE}"'))
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    arguments = [argument for call in calls for argument in (*call.args, *(named.value for named in call.keywords))]
    code = compile(tree, page, "exec")
    if not any(isinstance(argument, ast.Constant) and argument.value is ... for argument in arguments):
        exec(code, namespace)


def run_shell(text):
    for line in text.replace("\\\n", " ").splitlines():
        command = re.match(r"(?:\$ )?(?:\w+=\S+ )*(?:(?:torchrun .*|python )-m )?drgrpo ([^|>]*)", line)
        if command and not re.search(r"\[[-A-Z]|^doctor", command[1]):
            assert main(shlex.split(command[1], comments=True)) == 0, line


def run_page(text, namespace, page="page"):
    for block in BLOCK.finditer(text):
        note, language, code = block["note"] or "", block["language"], block["text"]
        if note.startswith("not run: "):
            continue
        if file := re.fullmatch(r"file: (\S+)", note) or re.match(r"# ([\w-]+\.\w+)\n", code):
            Path(file[1]).write_text(code, encoding="utf-8")
        elif language == "python":
            run_python(code, namespace, page)
        elif language in ("sh", "bash", "console"):
            run_shell(code)
        elif language == "toml":
            Config(**tomllib.loads(code))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, namespace):
    run_page(page.read_text(encoding="utf-8"), namespace, page.name)


@pytest.mark.parametrize(
    ("language", "code"), [("python", "assert not name"), ("sh", "drgrpo train demo --stepz 1"), ("toml", "beta = -1")]
)
def test_a_broken_example_is_caught(namespace, language, code):
    with pytest.raises((AssertionError, ValueError)):
        run_page(f"```{language}\n{code}\n```\n", namespace)


def test_every_setting_is_documented_with_its_default():
    rows = dict(re.findall(r"^\| `(\w+)` \| *(.*?) *\|", (ROOT / "docs/configuration.md").read_text(), re.M))
    for setting in fields(Config):
        documented = tomllib.loads(f"value = {rows[setting.name].strip('`')}")["value"] if rows[setting.name] else None
        assert documented == (list(setting.default) if isinstance(setting.default, tuple) else setting.default)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = (page.parent / file if file else page).read_text(encoding="utf-8")
        anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in re.findall(r"^#+ (.*)", target, re.M)]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"


def test_the_chart_shows_the_figures_of_its_page():
    drawn = re.findall(r">([\d.]+x)<", chart.PAGE.with_name("survival.svg").read_text(encoding="utf-8"))
    assert drawn == list(map(chart.label, chart.ratios(chart.PAGE.read_text(encoding="utf-8")).values()))
