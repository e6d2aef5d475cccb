"""Checks PyTorch on a GPU, by either route. With --device=cpu it runs wherever PyTorch does.

    torchrun --nproc-per-node 2 device_checks.py --backend=rlx
    LD_PRELOAD=.../libnccl.so.2 torchrun --nproc-per-node 2 device_checks.py --backend=nccl

Ranks share GPUs if there are too few.
"""

import argparse
import os
from datetime import timedelta
from pathlib import Path

import rlx.pytorch
import torch
import torch.distributed as dist
import training

LARGE = 8 << 20


def expect(tensor, values):
    expected = torch.as_tensor(values, dtype=tensor.dtype).expand(tensor.shape)
    torch.testing.assert_close(tensor.cpu(), expected, rtol=0, atol=0)


def dawdle(device):
    """Keeps the current stream busy, so that whatever does not wait for it gets ahead."""
    if device.type == "cuda":
        torch.cuda._sleep(100_000_000)


def collectives(rank, size, device):
    everyone = torch.arange(size)
    for dtype in torch.float32, torch.bfloat16, torch.int64:
        for async_op in False, True:
            mine = torch.full([size], rank, dtype=dtype, device=device)
            total, sent, gathered, swapped = (mine.clone() for _ in range(4))
            part, parts = mine[:1].clone(), [mine.clone() for _ in range(size)]
            works = [
                dist.all_reduce(total, async_op=async_op),
                dist.broadcast(sent, size - 1, async_op=async_op),
                dist.all_gather_into_tensor(gathered, mine[:1], async_op=async_op),
                dist.all_gather(parts, mine, async_op=async_op),
                dist.reduce_scatter_tensor(part, mine, async_op=async_op),
                dist.all_to_all_single(swapped, mine, async_op=async_op),
            ]
            for work in filter(None, works):
                work.wait()
            expect(total, everyone.sum())
            expect(sent, size - 1)
            expect(gathered, everyone)
            expect(torch.stack(parts).t(), everyone)
            expect(part, everyone.sum())
            expect(swapped, everyone)
    objects = [None] * size
    dist.all_gather_object(objects, rank)
    assert objects == list(range(size))
    dist.barrier()


def stream_order(rank, size, device):
    x = torch.zeros(LARGE, device=device)
    for finish in lambda work: work.wait(), lambda work: work.get_future().wait():
        dawdle(device)
        finish(dist.all_reduce(x.fill_(1), async_op=True))
        expect(x * 2, 2 * size)


def freed_inputs(rank, size, device):
    gathered = torch.empty(size, LARGE, device=device)
    if rank == 0:
        dawdle(device)
    x = torch.full([LARGE], rank + 0.0, device=device)
    work = dist.all_gather_into_tensor(gathered.view(-1), x, async_op=True)
    del x
    torch.full([LARGE], -1.0, device=device)  # takes its memory, if that has been let go
    work.wait()
    expect(gathered.t(), torch.arange(size))


def batch_that_sends_first(rank, size, device):
    x, got = (torch.full([LARGE], rank, device=device) for _ in range(2))
    source = (rank - 1) % size
    operations = [dist.P2POp(dist.isend, x, (rank + 1) % size), dist.P2POp(dist.irecv, got, source)]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    expect(got, source)


def pipeline(rank, size, device):
    x = torch.zeros(LARGE, device=device)
    if rank > 0:
        dist.recv(x, rank - 1)
    if rank < size - 1:
        dist.send(x + 1, rank + 1)
    expect(x, rank)


def subgroup(rank, size, device):
    members = list(range(1, size))
    group = dist.new_group(members)
    if rank in members:
        x = torch.ones(5, device=device)
        dist.all_reduce(x, group=group)
        expect(x, size - 1)


def parallel_training(rank, size, device):
    expected = training.train(training.make_model(device), device, range(size))
    for way in training.ddp, training.fsdp, training.tensor_parallel:
        losses = way(dist.group.WORLD, device).to(device)
        dist.all_reduce(losses)
        torch.testing.assert_close(losses.cpu() / size, expected, rtol=1e-4, atol=0)


def graph_replay(rank, size, device):
    x, graph = torch.ones(1000, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(x)
        dist.all_reduce(x, async_op=True).wait()
    for value in 1, 2:
        x.fill_(value)
        graph.replay()
        expect(x, value * size * size)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["rlx", "nccl"], default="rlx")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--eager", action="store_true", help="give init_process_group a device_id")
    options = parser.parse_args()

    checks = [pipeline, collectives, stream_order, freed_inputs, batch_that_sends_first, subgroup]
    checks.append(parallel_training)
    device = torch.device("cpu")
    if options.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        checks.append(graph_replay)
    if "rlx" not in dist.Backend.backend_list:
        rlx.pytorch.register()  # a source tree has no entry point

    dist.init_process_group(
        options.backend, timeout=timedelta(seconds=120), device_id=device if options.eager else None
    )
    rank, size = dist.get_rank(), dist.get_world_size()
    assert "librlx" in Path("/proc/self/maps").read_text(), "this is NCCL itself, not the drop-in"
    for check in checks:
        check(rank, size, device)
        if rank == 0:
            print(f"{check.__name__}: ok", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        print(f"{options.backend} on {device.type}, {size} ranks: all passed")


if __name__ == "__main__":
    main()
