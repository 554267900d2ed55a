"""The default room for snapshots, on machines that we do not have."""

import pytest

from mulligan.cli.flags import snapshot_room
from mulligan.host import disks
from mulligan.host.memory import GIB
from mulligan.job import settings


def default_for(monkeypatch, available):
    monkeypatch.setattr(settings, "available_memory", lambda: available)
    return settings.default_snapshot_memory()


def test_a_node_of_2_tb_holds_two_snapshots_of_70_gb_for_8_ranks(monkeypatch):
    available = int(0.96 * 2e12)
    assert 8 * 2 * 70e9 <= default_for(monkeypatch, available) <= available - 512 * GIB


@pytest.mark.parametrize("gibs", [0, 8, 1000])
def test_a_smaller_node_keeps_half_for_the_job(monkeypatch, gibs):
    assert default_for(monkeypatch, gibs * GIB) == gibs * GIB // 2


@pytest.mark.parametrize(
    ("kind", "root", "by_default"),
    [
        ("xfs", "/", True),
        ("lustre", "/", False),
        ("nfs4", "/", False),
        ("overlay", "/", False),
        ("ext4", "/var/lib/kubelet/pods/7/volumes/kubernetes.io~empty-dir/scratch", False),
    ],
)
def test_only_a_local_disk_is_spilled_to_unasked(monkeypatch, tmp_path, kind, root, by_default):
    real = disks.Path.read_bytes

    def read_bytes(path):
        if path.name != "mountinfo":
            return real(path)
        mounts = (line.split() for line in real(path).decode().splitlines())
        return "".join(
            f"{' '.join(each[:3])} {root} {each[4]} rw - {kind} none rw\n" for each in mounts
        ).encode()

    monkeypatch.setattr(disks.Path, "read_bytes", read_bytes)
    monkeypatch.setattr(disks, "_read_mount", disks._read_mount.__wrapped__)  # without its cache
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    _, size, folder = snapshot_room(None, None, None)
    assert (size > 0, folder) == ((True, tmp_path) if by_default else (False, None))
    assert snapshot_room(None, "1G", None)[1:] == (GIB, tmp_path)
    assert snapshot_room(None, None, tmp_path)[1] > 0
