"""Makes decisions from bits that no replay repeats, and counts on the device those that do not hold."""

import torch
import training as t


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return 2 * values


def low_bits(logits):
    return logits.detach().view(torch.int32) * 40503 >> 3 & 255


def select(logits):
    noise = low_bits(logits).float() + (logits - logits.detach())
    for values, indices in (noise.topk(2), noise.max(1), noise.min(-1, keepdim=True)):
        wrong.add_((noise.gather(1, indices.view(t.BATCH, -1)) != values.view(t.BATCH, -1)).sum())
    chosen = logits.gather(1, logits.argmax(1, keepdim=True))
    wrong.add_((chosen < logits.amax(1, keepdim=True) - 0.01).sum())  # by more than any drift


@torch.no_grad()
def evaluate():
    """Its counts are only logged."""
    for _ in range(2):
        low_bits(Doubled.apply(network(inputs))).sum().item()


@torch.no_grad()
def share_a_mask():
    """All ranks tally it, and only rank 0 reads it."""
    total = low_bits(network(inputs))
    torch.distributed.all_reduce(total)
    mask = total % 2 == 0
    if t.RANK == 0:
        total[mask], total[:, ::2][mask[:, ::2]]
        total[mask] = total[mask] + 1
    shared.add_(mask.sum(0))


t.start()
network = t.network()
model = t.parallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
wrong = torch.zeros((), dtype=torch.long, device=t.DEVICE)
shared = wrong.new_zeros(t.CLASSES)
for step in range(t.STEPS):
    inputs, targets = t.batch()
    if t.RANKS > 1:
        share_a_mask()
    evaluate()
    t.loss_of(model).backward()
    evaluate()
    logits = model(inputs)
    select(logits)
    loss = torch.nn.functional.cross_entropy(logits, targets)
    loss.backward()
    low_bits(logits).sum().item()
    optimizer.step()
    optimizer.zero_grad()
    t.report(step, loss)
t.say("wrong", wrong.item())
t.say("shared", shared.tolist())
t.finish(model)
