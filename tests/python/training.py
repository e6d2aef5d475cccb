"""A small model, trained in each of PyTorch's parallel ways. Each gives the losses of its steps."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

STEPS = 6


def make_model(device, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(10, 240), nn.Tanh(), nn.Linear(240, 7)).to(device)


def train(model, device, ranks):
    """Each step takes the data of `ranks`."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5), []
    random = [torch.Generator().manual_seed(rank) for rank in ranks]
    x = torch.cat([torch.randn(16, 10, generator=generator) for generator in random]).to(device)
    for _ in range(STEPS):
        loss = (model(x) - x[:, :7].sin()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def ddp(group, device):
    # The ranks start out different, so it has to broadcast. Small buckets overlap with backward.
    model = make_model(device, seed=dist.get_rank())
    model = DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.001)
    return train(model, device, [dist.get_rank()])


def shard(model, group, device):
    mesh = DeviceMesh.from_group(group, device.type)
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh)
    return model


def fsdp(group, device):
    return train(shard(make_model(device), group, device), device, [dist.get_rank()])


def tensor_parallel(group, device):
    mesh = DeviceMesh.from_group(group, device.type)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(make_model(device), mesh, plan)
    return train(model, device, range(dist.get_world_size()))
