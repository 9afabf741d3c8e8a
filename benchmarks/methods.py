"""The default against fine-tuning, every method side by side, and accuracy against the rank.

python -m benchmarks.methods data/gtsrb:64 data/grocery:128 data/omniglot:64 data/cifar100:64

Fine-tuning's rate is halved and doubled until the best on each set's validation images has none better on
either side. Only its winners are tested.
"""

import argparse
import multiprocessing
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import get_args

from benchmarks.methods_runs import Bench, Row, Run, Set
from benchmarks.table import Table
from modulation.adapters import RANKED
from modulation.manifest import Method
from training.devices import find_device
from training.recipe import RATES, Recipe
from training.reports.page import BLUE, GREY, ORANGE, new_axes
from training.scores import decathlon_score, mean_ranks

SEEDS = 0, 1
RANKS = 4, 12, Recipe.rank, None
CURVES: dict[Method, str] = {"mad": BLUE, "parallel": ORANGE, "mad+parallel": GREY}

Variant = tuple[Method, int | None]
Results = Mapping[Variant, Mapping[str, Row]]
"""By the set's name."""


def next_rates(size: int, scores: Mapping[float, float]) -> list[float]:
    """The rates of fine-tuning that are still to try, given the scores so far in the order of their runs."""
    if not scores:
        own = RATES["finetune"] * Recipe(image_size=size).pace_for_side
        return [own, 2 * own]
    return [rate for rate in (_best(scores) / 2, _best(scores) * 2) if rate not in scores]


def _best(scores: Mapping[float, float]) -> float:
    """Of equals the first, so a sweep ends where the scores are level."""
    return max(scores, key=scores.__getitem__)


def _finetune(data: Set, rate: float) -> Run:
    """The baseline keeps to floats."""
    return Run(data, "finetune", rate=rate)


class Comparison:
    """Queues each run once, the most wanted first."""

    def __init__(self, pool: Executor, bench: Bench, sets: Sequence[Set], on_all: int) -> None:
        self._pool, self._bench, self._sets, self._few = pool, bench, sets, sets[:on_all]
        self._tests: dict[Run, Future[Row]] = {}
        self._defaults = {data: Run(data, "mad", int8=True) for data in sets}
        for run in self._defaults.values():
            self._seeds(run)
        self.sweep: dict[Set, dict[float, float]] = {data: {} for data in sets}
        while untried := [(data, rate) for data in sets for rate in next_rates(data.size, self.sweep[data])]:
            scores = pool.map(bench.validate, [_finetune(*pair) for pair in untried])
            for (data, rate), score in zip(untried, scores, strict=True):
                self.sweep[data][rate] = score
        self._tuned = {data: _finetune(data, _best(scores)) for data, scores in self.sweep.items()}
        for run in self._tuned.values():
            self._seeds(run)

    def pairs(self) -> list[tuple[Run, list[Row]]]:
        runs = [runs[data] for data in self._sets for runs in (self._defaults, self._tuned)]
        return [(run, [test.result() for test in self._seeds(run)]) for run in runs]

    def start(self, variants: Sequence[Variant]) -> dict[Variant, dict[str, Future[Row]]]:
        def run(data: Set, variant: Variant) -> Run:
            known = {run[1:3]: run for run in (self._defaults[data], self._tuned[data])}
            return known.get(variant, Run(data, *variant))

        return {v: {data.name: self._test(run(data, v)) for data in self._few} for v in variants}

    def _seeds(self, run: Run) -> list[Future[Row]]:
        return [self._test(run._replace(seed=seed)) for seed in SEEDS]

    def _test(self, run: Run) -> Future[Row]:
        if run not in self._tests:
            self._tests[run] = self._pool.submit(self._bench.test, run)
        return self._tests[run]


def report_pairs(table: Table, comparison: Comparison) -> None:
    for data, scores in comparison.sweep.items():
        tried = ", ".join(f"{100 * score:.1f} at {rate:g}" for rate, score in sorted(scores.items()))
        table.add({"set": data.name, "finetune's validation accuracy, by rate": tried})
    for run, rows in comparison.pairs():
        table.add(
            {
                "set": run.data.name,
                "method": f"{run.method} at {run.rate:g}" if run.rate else run.method,
                "epochs": rows[0]["training"]["epochs"],
                "flips": rows[0]["training"]["flip"],
                "mean": f"{100 * fmean(row['accuracy'] for row in rows):.2f}",
                "by seed": ", ".join(f"{100 * row['accuracy']:.1f}" for row in rows),
                "served in": ", ".join(row["precision"] for row in rows),
                "calibration error": ", ".join(f"{row['calibration_error']:.3f}" for row in rows),
            }
        )


def report_methods(table: Table, results: Results, baseline: Mapping[str, float]) -> None:
    accuracies = {_title(variant): _accuracies(rows) for variant, rows in results.items()}
    ranks = mean_ranks(accuracies)
    for (title, own), rows in zip(accuracies.items(), results.values(), strict=True):
        table.add(
            {"method": title, "budget, %": f"{_budget(rows):.2f}"}
            | {name: 100 * accuracy for name, accuracy in own.items()}
            | {"mean": 100 * fmean(own.values()), "score": round(decathlon_score(own, baseline))}
            | {"mean rank": ranks[title]}
        )


def plot(path: Path, results: Results, baseline: Mapping[str, float]) -> None:
    """The paper's figure 2."""
    axes = new_axes(6, 3.8)
    axes.axhline(100 * fmean(baseline.values()), color="black", linestyle=":", label="finetune (100%)")
    for method, colour in CURVES.items():
        curve = {rank: rows for (own, rank), rows in results.items() if own == method}
        points = [(_budget(rows), 100 * fmean(_accuracies(rows).values())) for rows in curve.values()]
        axes.plot(*zip(*points, strict=True), "o-", color=colour, label=method)
        for rank, point in zip(curve, points, strict=True) if method == Recipe.method else ():
            axes.annotate(f"rank {rank or 'full'}", point, (-14, 7), textcoords="offset points", color=colour)
    axes.set(xscale="log", xlabel="parameters, against the backbone's", ylabel="mean test accuracy, %")
    axes.xaxis.set_major_formatter("{x:g}%")
    axes.margins(0.08, 0.12)
    axes.legend(frameon=False)
    axes.figure.savefig(path, metadata={"Date": None})  # type: ignore[union-attr]


def _title(variant: Variant) -> str:
    method, rank = variant
    return f"{method}, rank {rank or 'full'}" if method in RANKED else method


def _accuracies(rows: Mapping[str, Row]) -> dict[str, float]:
    return {name: row["accuracy"] for name, row in rows.items()}


def _budget(rows: Mapping[str, Row]) -> float:
    return 100 * fmean(row["budget"] for row in rows.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sets", nargs="+", type=Set.parse, metavar="FOLDER:SIZE")
    parser.add_argument("--all-on", type=int, default=2, metavar="N", help="all methods on the first N sets")
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--epochs", type=int, help="in place of the default")
    parser.add_argument("--workers", type=int, default=1, help="several keep a GPU busy while others measure")
    parser.add_argument("-o", "--output", type=Path, default=Path("results/methods"), metavar="FOLDER")
    arguments = parser.parse_args()
    table = Table(arguments.output / "methods.md")
    bench = Bench(arguments.output, arguments.backbone, str(find_device(arguments.device)), arguments.epochs)
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as pool:
        comparison = Comparison(pool, bench, arguments.sets, arguments.all_on)
        methods = comparison.start([(method, Recipe.rank) for method in get_args(Method) if method != "rpt"])
        # A full hybrid has twice the parameters of either half, so the paper leaves it out.
        ranks = comparison.start([(m, rank) for m in CURVES for rank in RANKS if rank or "+" not in m])
        report_pairs(table, comparison)
        if not arguments.all_on:
            return
        baseline = _accuracies({name: x.result() for name, x in methods["finetune", Recipe.rank].items()})
        for started in (methods, ranks):
            results = {v: {name: x.result() for name, x in tests.items()} for v, tests in started.items()}
            report_methods(table, results, baseline)
        plot(arguments.output / "budget.svg", results, baseline)


if __name__ == "__main__":
    main()
