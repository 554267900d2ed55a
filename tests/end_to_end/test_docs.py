"""The docs against the program."""

import re
import shlex

import pytest
import typer

from mulligan.cli.app import app
from tests.harness.cluster import ROOT
from tests.harness.shell import Shell
from tests.harness.tiers import variation

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = "\n".join(page.read_text() for page in PAGES)
COMMANDS = typer.main.get_command(app).commands


def flags_of(command):
    return {flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")}


def test_every_flag_is_documented_and_every_documented_flag_exists():
    for name, command in COMMANDS.items():
        assert not {flag for flag in flags_of(command) if not re.search(rf"{flag}\b(?!-)", TEXT)}, name
    uses = re.findall(r"(?:^|\$ |`)mulligan ([a-z]+)([^`\n#]*)", TEXT, re.MULTILINE)
    assert {name for name, _ in uses} == set(COMMANDS)
    for name, rest in uses:
        assert set(re.findall(r"--[a-z-]+", rest.partition(" -- ")[0])) <= flags_of(COMMANDS[name]), rest


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in {re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles}, (
                    page.name
                )


@variation
@pytest.mark.parametrize(("line", "shown"), re.findall(r"^\$ mulligan (.*)\n([^`]*)```", TEXT, re.MULTILINE))
def test_a_transcript_says_what_the_command_does(tmp_path, line, shown):
    def from_mulligan(text):
        return [
            re.sub(r"[\d.]+ s\b", "", each) for each in text.splitlines() if each.startswith("mulligan: ")
        ]

    (tmp_path / "examples").symlink_to(ROOT / "examples")
    result = Shell(tmp_path).call(*shlex.split(line.replace("torchrun", "torchrun --standalone")))
    assert result.returncode == 0, result.stderr
    assert from_mulligan(shown) and set(from_mulligan(shown)) <= set(from_mulligan(result.stderr))
