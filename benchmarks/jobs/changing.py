"""Changes all of its state, a part, or scattered rows, and waits every few steps with how much it was."""

import argparse
import json

import torch
from torch import nn

WIDTH, LAYERS = 128, 20


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("way", choices=["all", "frozen", "embedding"])
    parser.add_argument("state_bytes", type=int)
    parser.add_argument("every", type=int)
    arguments = parser.parse_args()

    rows = arguments.state_bytes // (4 * WIDTH * LAYERS)
    is_sparse = arguments.way == "embedding"
    tables = [nn.Embedding(rows, WIDTH, sparse=is_sparse, device="cuda") for _ in range(LAYERS)]
    trained = tables if is_sparse else tables[:1]
    optimizer = torch.optim.SGD([table.weight for table in trained], lr=0.1)
    count = max(rows // 1000, 2) if is_sparse else rows
    while True:
        touched = torch.zeros(LAYERS, rows, dtype=torch.bool)
        for _ in range(arguments.every):
            for index, table in enumerate(trained):
                touched[index, picked := torch.randperm(rows)[:count]] = True
                table(picked.cuda()).square().sum().backward()
            if arguments.way == "all":
                touched[:] = True
                for table in tables:
                    table.weight.detach().mul_(0.9)
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        changed = 4 * WIDTH * int(touched.sum())
        print(json.dumps({"changed": changed}), flush=True)
        input()


if __name__ == "__main__":
    main()
