"""Each rank has a table and biases of its own, under replicated layers. It prints them before each update.

Rows 0 and 1 are used in every step, and one more row in each. Words on the command line choose variations.
"""

import json
import sys

import torch
import training as t
from torch import nn

WORDS = set(sys.argv[1:])
ROWS, WIDTH = 40 + 8 * t.RANK, 4
t.start()
top = t.parallel(nn.Linear(WIDTH, 2).to(t.DEVICE))
torch.manual_seed(1 + t.RANK)
own = nn.Module()
own.table = nn.Embedding(ROWS, WIDTH, sparse="sparse" in WORDS).to(t.DEVICE)
own.biases = nn.Parameter(torch.zeros(ROWS, device=t.DEVICE))
if "flat" in WORDS:
    flat = torch.cat([own.table.weight.detach().flatten(), own.biases.detach()])
    own.table.weight.data, own.biases.data = flat[:-ROWS].view(ROWS, WIDTH), flat[-ROWS:]
kind = torch.optim.SGD if "sparse" in WORDS else torch.optim.Adagrad
optimizer = kind([*own.parameters(), *top.parameters()], lr=0.1)
for step in range(t.STEPS):
    if "written" in WORDS and step == 4:
        own.biases.data.mul_(0.5)
    rows = torch.tensor([0, 1, 2 + step]).to(t.DEVICE)
    outputs = top(own.table(rows) + own.biases[rows, None])
    if "sizes" in WORDS:  # one that older weights change, and their low bits do not
        outputs = outputs + own.biases.detach().sign().abs().cumsum(0).unique().mean() / ROWS
    t.say("used", step, (own.biases != 0).sum().item(), outputs.sum().item())
    outputs.square().mean().backward()
    table = torch.cat([own.table.weight, optimizer.state[own.table.weight].get("sum", own.table.weight)], 1)
    state = {"rows": table.tolist(), "biases": own.biases.tolist(), "top": top.module.weight.tolist()}
    t.say("state", t.RANK, step, json.dumps(state))
    optimizer.step()
    optimizer.zero_grad()
t.finish(own, top)
