"""Times Norma and its peers on this machine, prints the table, and draws the chart.

The times are kept in a CSV file. With --reuse, the table and the chart are made from such files as they are. Each file
then stands for one machine, and is named after it.
"""

import argparse
import csv
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

HERE = Path(__file__).parent
PASSES = ("forward", "backward")
# For each case and peer, the microseconds of each pass.
Times = dict[tuple[str, ...], dict[str, list[float]]]
KEY = ("op", "shape", "arg", "dtype")
MODEL_SHAPES = {
    tuple(case[column] for column in KEY)
    for case in csv.DictReader((HERE / "cases.csv").read_text().splitlines())
    if case["where it comes from"].startswith("model:")
}


def measure(bench: Path, cases: Path, device: str) -> str:
    peers = [sys.executable, str(HERE / "peers.py"), str(cases), "--device", device]
    if device == "cuda":
        # Compiling takes most of the time, and needs the GPU very little.
        shards = min(12, os.cpu_count() or 1)
        commands = [[*peers, "--compile-only", "--shard", f"{i}/{shards}"] for i in range(shards)]
        for process in [subprocess.Popen(command, stdout=subprocess.DEVNULL) for command in commands]:
            process.wait()
    ours = subprocess.check_output([bench, cases, "--device", device], text=True)
    return ours + subprocess.check_output(peers, text=True).split("\n", 1)[1]


def measure_forms(bench: Path, device: str) -> str:
    """More rows for the same file, which have no shape."""
    ours = subprocess.check_output([bench, "ops", "--only", "forms", "--device", device], text=True)
    passes = list(csv.DictReader(ours.splitlines()))
    rows = ""
    for both in zip(passes[::2], passes[1::2], strict=True):
        limits = ",".join(f"{float(row['us']) * float(row['of_stream']):.1f}" for row in both)
        rows += f"{both[0]['op']},,,bf16,stream,{limits},\n"
        rows += f"{both[0]['op']},,,bf16,norma,{both[0]['us']},{both[1]['us']},\n"
    peers = subprocess.check_output([sys.executable, HERE / "forms.py", "--device", device], text=True)
    return rows + peers.split("\n", 1)[1]


def read_times(path: Path) -> Times:
    times: Times = defaultdict(dict)
    for row in csv.DictReader(path.read_text().splitlines()):
        if row["fwd_us"]:
            case = times[tuple(row[column] for column in KEY)]
            measured = [float(row["fwd_us"]), float(row["bwd_us"])]
            # Both programs time `stream`. The limit is the faster one.
            case[row["peer"]] = [*map(min, measured, case.get(row["peer"], measured))]
    return times


def shares(case: dict[str, list[float]], index: int) -> tuple[float, float, str]:
    """Norma's share of the speed of `stream`, and the best peer's, with its name."""
    best, name = min((time[index], peer) for peer, time in case.items() if peer not in ("stream", "norma"))
    return case["stream"][index] / case["norma"][index], case["stream"][index] / best, name


def family(op: str, shape: str, arg: str, dtype: str) -> str:
    if (op, shape, arg, dtype) in MODEL_SHAPES:
        return "Shapes of real models"
    if not shape:
        return "BatchNorm" if op.startswith("batch_norm") else "The norms with their steps"
    if op == "weight_norm":
        return "WeightNorm, axis 0" if arg == "0" else "WeightNorm, later axes"
    names = {
        "group_norm": "GroupNorm, channels first",
        "group_norm_silu_channels_last": "GroupNorm + SiLU, channels last",
        "masked_group_norm": "GroupNorm, masked",
    }
    return names.get(op, "LayerNorm, RMSNorm, L2Norm")


def family_means(times: Times, index: int) -> dict[str, tuple[float, float]]:
    members = defaultdict(list)
    for key, case in times.items():
        members[family(*key)].append(shares(case, index))
    return {
        name: (geometric_mean(s[0] for s in found), geometric_mean(s[1] for s in found))
        for name, found in members.items()
    }


def print_table(machines: dict[str, Times]) -> None:
    def cell(ours: float, theirs: float, name: str = "") -> str:
        mark = "**" if theirs > 1.03 * ours else ""
        peer = f"{theirs:.2f} {name}".rstrip()
        return f"{mark}{ours:.2f}{mark} ({peer})"

    rows = defaultdict(list)
    for machine, times in machines.items():
        for index, name in enumerate(PASSES):
            rows["Case"].append(f"{machine}, {name}")
            rows["---"].append("---")
            for members, means in family_means(times, index).items():
                rows[f"{members}: geometric mean"].append(cell(*means))
            for key, case in times.items():
                rows[" ".join(filter(None, key))].append(cell(*shares(case, index)))
    for label, cells in rows.items():
        print("|", " | ".join([label, *cells]), "|")


def draw_chart(machines: dict[str, Times], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "norma", "font.size": 9})
    size = (8.5, 0.4 + 3.4 * len(machines))
    figure, grid = plt.subplots(len(machines), 2, figsize=size, sharey=True, squeeze=False, layout="constrained")
    for (machine, times), plots in zip(machines.items(), grid, strict=True):
        for index, plot in enumerate(plots):
            means = family_means(times, index)
            for side, (label, colour) in enumerate((("Norma", "#1b6ca8"), ("best peer of each case", "#b8b8b8"))):
                places = [row + 0.4 * side - 0.2 for row in range(len(means))]
                bars = plot.barh(places, [mean[side] for mean in means.values()], 0.4, label=label, color=colour)
                plot.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
            plot.set(title=f"{machine}, {PASSES[index]}", xlim=(0, 1.15), xlabel="share of the speed of memory")
            plot.set_yticks(range(len(means)), list(means))
            plot.spines[["top", "right"]].set_visible(False)
    grid[0, 0].invert_yaxis()
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="lower left", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path, nargs="+", help="CSV files of times; the chart goes beside the first")
    parser.add_argument("--reuse", action="store_true")
    parser.add_argument("--forms", action="store_true", help="also time the cases of forms.cpp")
    parser.add_argument("--cases", type=Path, default=HERE / "cases.csv")
    parser.add_argument("--bench", type=Path, default=HERE / "../../build/bin/norma-bench")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    args = parser.parse_args()
    first = args.times[0]
    if not args.reuse:
        if len(args.times) > 1:
            parser.error("got several files of times, but writes only one; --reuse reads several")
        beside = first.with_suffix(".tmp")
        forms = measure_forms(args.bench, args.device) if args.forms else ""
        beside.write_text(measure(args.bench, args.cases, args.device) + forms)
        beside.replace(first)
    machines = {path.stem: read_times(path) for path in args.times}
    print_table(machines)
    draw_chart(machines, first.with_suffix(".svg"))


if __name__ == "__main__":
    main()
