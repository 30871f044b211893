import base64
import json
import os
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from drgrpo.cli import main
from drgrpo.experiments.description import describe
from drgrpo.experiments.results import Results
from drgrpo.experiments.study import Study
from drgrpo.run.log import Log
from tests.experiments.folders import SETTINGS, write_run, write_study
from tests.training import make_trainer

MARKUP = '</div></table><script>document.title="ran"</script><img src=x> &lt; {{ 7 * 7 }} <!--'
GROUPS = [
    {
        "step": 1,
        "prompt": prompt,
        "answer": MARKUP,
        "completions": [
            {"text": text, "length": 3, "truncated": False, "reward": reward}
            for text, reward in [(MARKUP, 1.0), ("a\n  b\0\ud800", 0.0), ("", None)]
        ],
    }
    for prompt in (MARKUP, [{"role": "user", "content": MARKUP}])
]
# Opens the page as a reader would, and copies out what only a browser knows.
INSPECTOR = """<iframe src="page.html" width="1100" onload="
    const page = this.contentDocument, root = page.documentElement;
    document.querySelector('.widths').textContent = [...page.images].map(image => image.naturalWidth).join(' ');
    document.querySelector('.overflow').textContent = root.scrollWidth - root.clientWidth;
    document.querySelector('.title').textContent = page.title;
    document.querySelector('.shown').textContent = page.body.innerText;
"></iframe><pre class="widths"></pre><pre class="overflow"></pre><pre class="title"></pre><pre class="shown"></pre>"""


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.texts, self._class = [], {}, None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self._class = dict(attributes).get("class")

    def handle_endtag(self, tag):
        self._class = None

    def handle_data(self, text):
        self.texts.setdefault(self._class, []).append(text)


def drawings(page):
    images = (attributes for tag, attributes in page.elements if tag == "img")
    return {each["alt"].partition(" against")[0]: base64.b64decode(each["src"].partition(",")[2]) for each in images}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    runs = [{"correct": [20, 40, final], "groups": GROUPS} for final in (60, 64)]
    variants = {"first": runs, "second": [runs[0], None]}
    folder = tmp_path_factory.mktemp("report") / "study"
    write_study(folder, variants, failures={"second-seed1": MARKUP}, description=MARKUP, target_accuracy=0.5)
    assert (
        main(["report", str(folder), *(f"--output={folder}/page.{kind}" for kind in ("html", "md", "svg", "png"))]) == 0
    )
    return folder


def test_the_page_is_self_contained_and_its_text_is_text(study):
    page = Page((study / "page.html").read_text(encoding="utf-8"))
    assert {tag for tag, _ in page.elements}.isdisjoint({"script", "link", "a"})
    sources = [attributes["src"] for _, attributes in page.elements if "src" in attributes]
    assert len(sources) == 4
    for source in sources:
        drawing = ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))
        assert {"Step", "Wall time in training, s", "first", "second"} <= set(drawing.itertext())
    assert page.texts["text completion"][:2] == [MARKUP, "a\n  b\\x00\\ud800"]
    assert page.texts["text prompt"][0] == page.texts["text answer"][0] == MARKUP


def test_a_browser_draws_the_curves_and_shows_markup_as_typed(study, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("there is no chromium on PATH")
    (study / "inspector.html").write_text(INSPECTOR)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files" + " --no-sandbox" * (os.geteuid() == 0)
    command = [
        browser,
        *flags.split(),
        f"--user-data-dir={tmp_path}",
        "--dump-dom",
        (study / "inspector.html").as_uri(),
    ]
    seen = Page(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout).texts
    assert [int(width) > 500 for width in seen["widths"][0].split()] == [True] * 4
    assert (seen["title"], seen["overflow"]) == (["study"], ["0"])
    # The description, the failure, and the prompt, answer and completion of the two groups that are open.
    assert seen["shown"][0].count(MARKUP) == 8
    assert "62 ± 25" in seen["shown"][0]


def test_the_table_and_the_plot_can_go_in_documents(study):
    markdown = (study / "page.md").read_text(encoding="utf-8")
    assert "| Greedy accuracy after, % | 62 ± 25 | 60.0 |" in markdown
    assert "\\<script\\>" in markdown
    assert "Held-out greedy accuracy" in ElementTree.parse(study / "page.svg").getroot().itertext()
    assert (study / "page.png").read_bytes().startswith(b"\x89PNG")


def test_accuracy_is_drawn_with_its_interval(study):
    # Three runs, on two axes.
    assert drawings(Page((study / "page.html").read_text()))["Held-out greedy accuracy"].count(b"PolyCollection_") == 6


def test_a_study_names_its_model_data_and_what_its_variants_change():
    variants = {"plain": {}, "pulled": {"beta": 0.04}}
    setup = describe(Results("", {name: [] for name in variants}, Study(settings=SETTINGS, variants=variants)))
    assert setup.facts == [("Model", ["m"]), ("Training data", ["d"])]
    assert dict(setup.chosen).items() >= {"beta": ["0.0", "0.04"], "seed": ["[0, 1, 2]"]}.items()
    assert dict(setup.defaults)["top_k"] == ["0"]


def test_a_graded_verifier_gets_each_reward_in_place_of_accuracy(tmp_path):
    variants = {
        name: [{"correct": [20, final + seed], "graded": True} for seed in range(3)]
        for name, final in (("first", 40), ("second", 60))
    }
    folder = write_study(tmp_path / "study", variants, target_accuracy=0.5)
    assert main(["report", str(folder), f"--output={tmp_path}/page.html", f"--output={tmp_path}/page.md"]) == 0
    parts = [f"Held-out {kind} reward: {name}" for kind in ("greedy", "sampled") for name in ("form", "{brevity}")]
    assert list(drawings(Page((tmp_path / "page.html").read_text())))[:5] == ["Held-out greedy reward", *parts]
    table = (tmp_path / "page.md").read_text(encoding="utf-8")
    assert "| Greedy reward after, form | 0.410 ± 0.025 | 0.610 ± 0.025 |" in table
    assert "greedy reward: +0.200 (95% interval +0.177 to +0.223), which is beyond noise" in table
    assert not any(word in table for word in ("accuracy", "Gain", "Time to", "never"))


def test_a_run_may_lose_its_accuracy_midway(tmp_path):
    run = write_run(tmp_path / "run", [20, 30])
    nothing = dict.fromkeys(["greedy_accuracy", "greedy_interval", "greedy_correct", "greedy_reward"])
    Log(run / "evaluations.jsonl").append({"step": 2, "train_time": 20.0} | nothing)
    assert main(["report", str(run), f"--output={tmp_path}/page.html"]) == 0
    texts = Page((tmp_path / "page.html").read_text(encoding="utf-8")).texts[None]
    assert ("Greedy accuracy before, %" in texts, "Greedy accuracy after, %" in texts) == (True, False)


def test_real_runs_are_reported_with_or_without_evaluation(tmp_path):
    runs = [tmp_path / "_$\\frac$<b>", tmp_path / "blind"]
    make_trainer(runs[0], max_steps=2, beta=0.04, system_prompt=MARKUP).train()
    make_trainer(runs[1], max_steps=1, eval_size=0).train()
    assert main(["report", *map(str, runs), "--output", str(tmp_path / "page.html")]) == 0
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    reward = next(iter(json.loads((runs[0] / "config.json").read_text())["rewards"]))
    assert {f"Training reward: {reward}", "KL from the starting model", "Gradient norm"} <= drawings(page).keys()
    assert {"Model", "Training data", "Evaluation data", reward, "beta", "0.04", MARKUP} <= set(page.texts[None])
    assert "script" not in dict(page.elements)
    assert runs[0].name in page.texts[None]
    assert len(page.texts["text prompt"]) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{here} --output {here}/a.html", "neither a run nor a study"),
        ("{here}/run --output {here}/a.pdf", ".html"),
        ("{here}/run {study} --output {here}/a.html", "give it alone"),
        ("{here}/run --output {here}/run/config.json/a.md", "can't write"),
    ],
)
def test_a_mistake_is_one_line(study, tmp_path, capsys, arguments, message):
    write_run(tmp_path / "run", [1, 2])
    assert main(["report", *arguments.format(here=tmp_path, study=study).split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
