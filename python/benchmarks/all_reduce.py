"""Times torch.distributed.all_reduce of CPU tensors, on rlx and on Gloo in the same processes.

    torchrun --nproc-per-node 2 python/benchmarks/all_reduce.py

The two take turns at each size. A figure is the median round's mean, on the slowest rank.
"""

from __future__ import annotations

import argparse
import statistics
import time

import torch
import torch.distributed as dist


def time_calls(tensor: torch.Tensor, group: dist.ProcessGroup, calls: int, future: bool) -> float:
    """Seconds for each call, equal on all ranks."""
    dist.barrier()
    start = time.perf_counter()
    if future:
        for _ in range(calls):
            dist.all_reduce(tensor, group=group, async_op=True).get_future().wait()
    else:
        for _ in range(calls):
            dist.all_reduce(tensor, group=group)
    seconds = torch.tensor((time.perf_counter() - start) / calls, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def check(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    size = dist.get_world_size()
    tensor.fill_(dist.get_rank() + 1)
    dist.all_reduce(tensor, group=group)
    if not tensor.eq(size * (size + 1) // 2).all():
        raise SystemExit(f"{dist.get_backend(group)} gave a wrong sum of {tensor.nbytes} bytes")
    tensor.zero_()  # so that it stays finite


def compare(size: int, groups: list[dist.ProcessGroup], options: argparse.Namespace) -> list[float]:
    tensor = torch.empty(size // 4, dtype=torch.float32)
    counts = []
    for group in groups:
        check(tensor, group)
        counts.append(max(1, int(options.seconds / time_calls(tensor, group, 3, options.future))))
    rounds = [
        [time_calls(tensor, group, calls, options.future) for group, calls in zip(groups, counts)]
        for _ in range(options.rounds)
    ]
    return [statistics.median(times) for times in zip(*rounds)]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minbytes", type=int, default=8)
    parser.add_argument("--maxbytes", type=int, default=64 << 20)
    parser.add_argument("--stepfactor", type=int, default=2, help="from one size to the next")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.05, help="of calls in a round")
    parser.add_argument("--future", action="store_true", help="wait on a future, as DDP does")
    options = parser.parse_args()
    if (
        not 4 <= options.minbytes <= options.maxbytes
        or options.stepfactor < 2
        or options.rounds < 1
    ):
        parser.error("it takes 4 <= minbytes <= maxbytes, a factor of 2 or more, and a round")
    return options


def main() -> None:
    options = parse()
    dist.init_process_group("rlx")
    groups = [dist.new_group(backend=name) for name in ("rlx", "gloo")]
    rows = [f"# {dist.get_world_size()} ranks, PyTorch {torch.__version__}"]
    rows.append(f"{'bytes':>10} {'rlx us':>10} {'Gloo us':>10} {'Gloo/rlx':>9}")
    size = options.minbytes
    while size <= options.maxbytes:
        ours, gloo = compare(size, groups, options)
        rows.append(f"{size:10} {ours * 1e6:10.1f} {gloo * 1e6:10.1f} {gloo / ours:9.2f}")
        size *= options.stepfactor
    if dist.get_rank() == 0:
        print(*rows, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
