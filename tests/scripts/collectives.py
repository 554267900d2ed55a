"""Every collective, sends and receives, a group and splits, each checked against arithmetic."""

import torch
import torch.distributed as dist
import training as t

t.start(device_id=t.DEVICE)  # so that new groups are splits
ranks, left, right = range(t.RANKS), (t.RANK - 1) % t.RANKS, (t.RANK + 1) % t.RANKS
parameter = torch.nn.Parameter(torch.ones(4, device=t.DEVICE))
optimizer = torch.optim.SGD([parameter], lr=0.1)
pairs = [dist.new_group([first, first + 2]) for first in range(2)]


def full(value, count=2):
    return torch.full((count,), float(value), device=t.DEVICE)


def check(tensor, *expected):
    assert tensor.tolist() == list(expected), (tensor, expected)


for step in range(t.STEPS):
    mine, total = t.RANK + step, sum(rank + step for rank in ranks)
    for op, expected in (
        (dist.ReduceOp.SUM, total),
        (dist.ReduceOp.MAX, t.RANKS - 1 + step),
        (dist._make_nccl_premul_sum(2.0), 2 * total),
    ):
        dist.all_reduce(x := full(mine), op)
        check(x, expected, expected)
    dist.broadcast(x := full(mine), 1)
    check(x, 1 + step, 1 + step)
    dist.reduce(x := full(mine, 1), 2)
    check(x, total if t.RANK == 2 else mine)
    dist.all_gather_into_tensor(x := full(0, t.RANKS), full(mine, 1))
    check(x, *(rank + step for rank in ranks))
    dist.reduce_scatter_tensor(y := full(0, 1), x)
    check(y, t.RANKS * mine)
    dist.all_to_all_single(y := full(0, t.RANKS), x + 100 * t.RANK)
    check(y, *(mine + 100 * rank for rank in ranks))
    parts = [full(0, 1) for _ in ranks] if t.RANK == 0 else None
    dist.gather(full(mine, 1), parts)
    dist.scatter(y := full(0, 1), parts)
    check(y, mine)
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, full(mine, 1), right), dist.P2POp(dist.irecv, y, left)]
    ):
        work.wait()
    check(y, left + step)
    if step == 3:  # one made and one ended in the middle of the job
        dist.destroy_process_group(pairs[t.RANK % 2])
        pairs = [dist.new_group([first, first + 2]) for first in range(2)]
    dist.all_reduce(x := full(t.RANK, 1), group=pairs[t.RANK % 2])
    check(x, 2 * (t.RANK % 2) + 2)
    parameter.grad = full(total, 4)
    optimizer.step()
    t.report(step, parameter.sum())
t.finish(parameter)
