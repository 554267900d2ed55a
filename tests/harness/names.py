"""Probes for every name that Mulligan relies on. As a script it prints the version, and then the problems."""

import importlib

import torch

from mulligan.job.torch_names import HOOKS, USER_MODE, Probe


def problems():
    found = []
    for needs in (HOOKS, USER_MODE):
        for place in (place for places in needs.values() for place in places):
            importlib.import_module(place.partition(":")[0])
        Probe(needs, torch.__version__, lambda problem, name, detail: found.append(detail)).start()
    return found


if __name__ == "__main__":
    print(torch.__version__, *problems(), sep="\n")
