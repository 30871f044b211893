"""Held-out accuracy against GPU-minutes on the real workload, for the trainer and for TRL with vLLM.

    python -m bench.accuracy train runs/curves/ours --minutes 5
    python -m bench.accuracy train runs/curves/warm --minutes 5 --warm-start smollm2-gsm8k-sft
    python -m bench.accuracy train runs/curves/trl --minutes 5 --trl
    python -m bench.accuracy score runs/curves/*
    python -m bench.accuracy plot runs/curves/* --output accuracy.svg

A run has a new process, whose clock stands still only while a snapshot is written. Our minutes count from its launch,
with no kernel built, and include any warm start. TRL's begin at its first step, and its start-up is stated apart.
Snapshots are scored afterwards, by one evaluator, so no evaluation warms an engine or takes training's time.
"""

import argparse
import contextlib
import json
from pathlib import Path
from statistics import fmean

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bench import accuracy_peers, vllm_peers
from bench.chart import STYLE
from bench.harness import Contender, caches_in
from bench.training_peers import real_settings
from bench.workload import DRY_RUN
from drgrpo import Config
from drgrpo.train.arguments import read_eval_job
from drgrpo.train.evaluation import evaluate, prepare_evaluation
from drgrpo.utils.distributed import World

CURVE = "curve.json"
RECIPE = "smollm2-gsm8k-5min"


def train(folder, recipe, warm_start, trl, minutes, points, seed, label):
    folder.mkdir(parents=True)
    # One budget of time stands for the recipe's own.
    settings = real_settings(recipe) | {"seed": seed, "max_steps": None, "max_sampled_tokens": None}
    label = label or ("TRL with vLLM" if trl else "drgrpo" + " with a warm start" * bool(warm_start))
    first_stage = [real_settings(warm_start) | {"seed": seed}] if warm_start else []
    if trl:
        make, environment = accuracy_peers.trl_run, None if DRY_RUN else vllm_peers.ENVIRONMENT
    else:
        make, environment = accuracy_peers.drgrpo_run, caches_in(folder / "caches")
    clock = accuracy_peers.Clock(folder, 60 * minutes, points)
    with contextlib.closing(Contender(make, warm_ups=0, environment=environment)) as contender:
        contender.wait()
        curve = contender.run(clock, settings, *first_stage)
    record = {"label": label, "settings": settings, "warm_start": first_stage} | curve
    (folder / CURVE).write_text(json.dumps(record, indent=2))
    print(f"{folder}: {curve['points'][-1]['step']} steps, after a start-up of {curve['startup']:.0f} s")


def score(folders):
    for folder in folders:
        curve = json.loads((folder / CURVE).read_text())
        for point in (point for point in curve["points"] if "accuracy" not in point):
            config = Config(**curve["settings"] | {"model": point["model"], "eval_samples": 0})
            collector, prompts, _ = prepare_evaluation(read_eval_job(config), World.from_env())
            record = evaluate(collector, prompts).record()
            collector.engine.release()
            point |= {"accuracy": record["greedy_accuracy"], "correct": record["greedy_correct"]}
            (folder / CURVE).write_text(json.dumps(curve, indent=2))
            print(f"{folder}: {point['accuracy']:.1%} at {point['seconds']:.0f} s", flush=True)


def plot(folders, output):
    """A faint line a run, and the mean of those that share a label."""
    runs = {}
    for folder in folders:
        curve = json.loads((folder / CURVE).read_text())
        if any("accuracy" not in point for point in curve["points"]):
            raise SystemExit(f"{folder} has snapshots with no accuracy: score it first")
        runs.setdefault(curve["label"], []).append([(x["seconds"] / 60, x["accuracy"]) for x in curve["points"]])
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8, 3.4), layout="constrained")
        axes = figure.subplots()
        for colour, (label, lines) in enumerate(runs.items()):
            for line in lines:
                axes.plot(*zip(*line, strict=True), color=f"C{colour}", linewidth=0.8, alpha=0.35)
            means = [tuple(map(fmean, zip(*points, strict=True))) for points in zip(*lines, strict=True)]
            label += f" (mean of {len(lines)} runs)" * (len(lines) > 1)
            axes.plot(*zip(*means, strict=True), color=f"C{colour}", marker="o", markersize=3, label=label)
        axes.set_xlabel("GPU-minutes, with drgrpo's start-up and without TRL's")
        axes.set(ylabel="Held-out greedy accuracy", xlim=(0, None), ylim=(0, None))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.legend(frameon=False, loc="lower center", ncols=len(runs), fontsize="small")
        figure.savefig(output, metadata={"Date": None} if output.suffix == ".svg" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    training, scoring, plotting = (commands.add_parser(each.__name__) for each in (train, score, plot))
    training.set_defaults(command=train)
    training.add_argument("folder", type=Path)
    training.add_argument("--recipe", default=RECIPE, help="a name or a TOML file; TRL takes its batch and its rate")
    stages = training.add_mutually_exclusive_group()
    stages.add_argument("--warm-start", metavar="RECIPE", help="a recipe of sft, to run first")
    stages.add_argument("--trl", action="store_true")
    training.add_argument("--minutes", type=float, default=5.0)
    training.add_argument("--points", type=int, default=5, help="snapshots, evenly spread over the time of RL")
    training.add_argument("--seed", type=int, default=0)
    training.add_argument("--label", help="in the plot, which averages the runs that share one")
    for each, command in ((scoring, score), (plotting, plot)):
        each.set_defaults(command=command)
        each.add_argument("folders", type=Path, nargs="+")
    plotting.add_argument("--output", type=Path, required=True)
    arguments = vars(parser.parse_args())
    arguments.pop("command")(**arguments)


if __name__ == "__main__":
    main()
