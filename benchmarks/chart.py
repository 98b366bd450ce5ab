"""Draws `docs/figures/speed.png` from the README's table of speeds, so that the two agree."""

import pathlib
import re

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import StrMethodFormatter

ROOT = pathlib.Path(__file__).parent.parent
ROW = re.compile(r"^\| (.+?) \| (.+?) \| ([\d.]+)× \| ([\d.]+)× \|$", re.MULTILINE)


def main() -> None:
    rows = ROW.findall((ROOT / "README.md").read_text(encoding="utf-8"))
    jobs, peers, *speeds = zip(*rows, strict=True)
    figure, axes = plt.subplots(figsize=(9, 0.42 * len(rows) + 0.9), layout="constrained")
    places = np.arange(len(rows))
    for own, offset, version in zip(speeds, (-0.2, 0.2), ("0.10", "0.12"), strict=True):
        lengths = np.array(own, float) - 1
        bars = axes.barh(places + offset, lengths, 0.4, left=1, label=f"JAX {version}")
        axes.bar_label(bars, [f"{speed}×" for speed in own], padding=2, fontsize=8)
    labels = [f"{job}\nbeside {peer}" for job, peer in zip(jobs, peers, strict=True)]
    axes.set_yticks(places, [label.replace("`", "") for label in labels], fontsize=8)
    axes.set(xscale="log", xlim=(0.25, 600), xlabel="Times the peer's speed, on a CPU")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(ROOT / "docs/figures/speed.png", dpi=100)


if __name__ == "__main__":
    main()
