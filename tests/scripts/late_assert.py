"""Replays a graph, and then makes a mistake that no later call of its own would show."""

import traceback

import torch
import training as t

t.start()
table, index = torch.ones(3, 2, device=t.DEVICE), torch.tensor([5], device=t.DEVICE)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    table.mul_(2)
graph.replay()
t.say("idle", torch.cuda.current_stream().query(), "sum", table.sum().item())
try:
    torch.nn.functional.embedding(index, table)
    t.say("went on")
except RuntimeError as error:
    t.say(traceback.extract_tb(error.__traceback__)[0].line, str(error).splitlines()[0])
