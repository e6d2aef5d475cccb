"""What people run on a process group."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import training
from ranks import context, on_groups, run_group
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

CPU = torch.device("cpu")


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("way", [training.ddp, training.fsdp, training.tensor_parallel])
def test_losses_follow_gloo(way, size):
    def main(rank, size):
        ours, theirs = way(dist.group.WORLD, CPU), way(dist.new_group(backend="gloo"), CPU)
        assert ours[-1] < 0.8 * ours[0]
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)

    run_group(size, main)


@on_groups(4)
def test_a_mesh_of_two_dimensions(rank, size):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    losses = training.train(fully_shard(training.make_model(CPU), mesh=mesh), CPU, [rank])
    dist.all_reduce(losses, dist.ReduceOp.AVG)
    torch.testing.assert_close(losses, training.train(training.make_model(CPU), CPU, range(size)))


@pytest.mark.parametrize("size", [2, 3])
def test_distributed_checkpoints(size, tmp_path):
    def main(rank, size):
        def sharded(seed):
            return training.shard(
                training.make_model(CPU, seed), dist.group.WORLD, CPU
            ).state_dict()

        checkpoint.save(sharded(1), checkpoint_id=tmp_path / "1")
        checkpoint.async_save(sharded(2), checkpoint_id=tmp_path / "2").result()
        for seed in 1, 2:
            state = sharded(0)
            checkpoint.load(state, checkpoint_id=tmp_path / str(seed))
            for name, expected in training.make_model(CPU, seed).state_dict().items():
                assert torch.equal(state[name].full_tensor(), expected)

    run_group(size, main)


@pytest.mark.parametrize("way", ["ddp", "fsdp"])
def test_a_rank_killed_during_backward_raises_on_the_others(way):
    killed_at = context.Value("d", 0, lock=False)

    def die(_):
        time.sleep(0.2)  # until the others wait for it
        killed_at.value = time.monotonic()
        os.kill(os.getpid(), signal.SIGKILL)

    def watch(module, inputs, output):
        output.register_hook(die)

    def main(rank, size):
        model = plain = training.make_model(CPU)
        if way == "ddp":
            model = DistributedDataParallel(model)
        else:
            training.shard(model, dist.group.WORLD, CPU)
        training.train(model, CPU, [rank])
        if rank == 1:
            plain[1].register_forward_hook(watch)
        with pytest.raises(RuntimeError, match="rank 1"):
            training.train(model, CPU, [rank])
        # The group's timeout is 120 s, and the heartbeat's 30.
        assert time.monotonic() - killed_at.value < 10

    run_group(3, main, killed=[1])
