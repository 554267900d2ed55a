"""Every command in the docs is run by a test, or is marked as needing hardware."""

import ast
import re

import pytest

from tests.docs.pages import PAGES, TRANSCRIPTS, commands, is_among
from tests.harness.cluster import ROOT


def typed_by_tests():
    lines = []
    for path in ROOT.glob("tests/*/test_*.py"):
        if re.search(r"\.(types|starts)\(", source := path.read_text()):
            for node in ast.walk(ast.parse(source)):
                match node:
                    case ast.Call(ast.Attribute(_, "types" | "starts"), [ast.Constant(line), *_]):
                        lines.append(line)
    # The simulator stands in for the GPUs of a line that names none.
    return lines + [re.sub(r"(?<=mulligan run) --sim-gpus \d+", "", line) for line in lines]


def run_by_ci():
    """No test can run these, because they run the tests."""
    targets = re.search(r"^exec make (.*)", (ROOT / ".ci/run").read_text(), re.MULTILINE)[1]
    return [".ci/run", f"make {targets}", *(f"make {target}" for target in targets.split())]


def untested(page, lines):
    return [each.text for each in commands(page) if not (each.needs_hardware or is_among(each, lines))]


def test_every_command_is_run_or_marked():
    lines = typed_by_tests() + run_by_ci() + [line for line, _ in TRANSCRIPTS]
    left = [f"{page.name}: {text}" for page in PAGES for text in untested(page.read_text(), lines)]
    assert not left, (
        "Give each of these to `types` or `starts` in a test, or mark it: `# needs a GPU` in a block,"
        " and `(needs a GPU)` after it in a sentence.\n" + "\n".join(left)
    )


@pytest.mark.parametrize(
    ("page", "left"),
    [
        ("```sh\nmulligan log --rank 1 --json  # so\nfrob\n```", ["frob"]),
        ("```\nmulligan log --rank 1\n```", ["mulligan log --rank 1"]),
        ("```\nmulligan log --rank R [--all] [--json]\n```", ["mulligan log --rank R [--all] [--json]"]),
        ("```\nmulligan log --rank R [--json]\n```", []),
        ("- So:\n  ```zsh\n  frob \\\n    it\n  frob  # needs a GPU\n  ```", ["frob it"]),
        ("So:\n\n    frob\n", ["frob"]),
        ("```console\n$ frob\nfrobbed\n```\n```python\nfrob()\n```", ["frob"]),
        ("`mulligan log`, `mulligan lo`, `frob\n-x`, `./frob`", ["mulligan lo", "frob -x", "./frob"]),
        ("`make it` (needs a GPU), `A=1 make so`, `no GPU found`", ["A=1 make so"]),
    ],
)
def test_an_untested_command_is_noticed(page, left):
    assert untested(page, ["mulligan log --rank 1 --json"]) == left
