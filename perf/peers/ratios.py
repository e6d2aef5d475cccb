"""Condenses runs into ratios. A time is only ever compared with one from the same run."""

from dataclasses import dataclass
from statistics import geometric_mean, median


@dataclass(frozen=True)
class Sample:
    microseconds: float  # rlx's
    ratio: float  # the rival's time over that


Run = dict[int, Sample]  # by size


@dataclass(frozen=True)
class Comparison:
    """Medians over the runs, by size."""

    microseconds: dict[int, float]
    ratios: dict[str, dict[int, float]]  # by rival

    @staticmethod
    def of(runs: dict[str, list[Run]]) -> "Comparison":
        every = [run for rivals in runs.values() for run in rivals]
        sizes = list(every[0])
        return Comparison(
            {size: median(run[size].microseconds for run in every) for size in sizes},
            {
                name: {size: median(run[size].ratio for run in rivals) for size in sizes}
                for name, rivals in runs.items()
            },
        )

    def rival_microseconds(self, name: str) -> dict[int, float]:
        return {size: self.microseconds[size] * ratio for size, ratio in self.ratios[name].items()}

    def against_best(self) -> dict[int, float]:
        """Against whichever rival is the fastest at each size."""
        return {size: min(r[size] for r in self.ratios.values()) for size in self.microseconds}

    def limited_by(self, bare: "Comparison") -> "Comparison":
        """The ratios that rlx would have if it were as fast as the rival in `bare`."""
        share = bare.against_best()
        return Comparison(
            {size: time * share[size] for size, time in self.microseconds.items()},
            {name: {s: r[s] / share[s] for s in r} for name, r in self.ratios.items()},
        )

    def on_the_scale_of(self, other: "Comparison") -> "Comparison":
        """With the times that rlx would have if the best rival were as fast as in `other`."""
        ours, theirs = self.against_best(), other.against_best()
        return Comparison(
            {s: time * theirs[s] / ours[s] for s, time in other.microseconds.items()}, self.ratios
        )

    def row(self, title: str) -> str:
        best = self.against_best()
        worst = min(best, key=best.__getitem__)
        mean = geometric_mean(best.values())
        return f"| {title} | {mean:.2f} | {best[worst]:.2f}, at {name_size(worst)} |"


def name_size(size: int) -> str:
    for shift, unit in ((20, "MiB"), (10, "KiB")):
        if size >> shift:
            return f"{size / (1 << shift):.4g} {unit}"
    return f"{size} B"
