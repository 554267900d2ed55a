import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from mulligan.errors import MulliganError
from mulligan.network import secret


@pytest.fixture(autouse=True)
def own_file(tmp_path, monkeypatch):
    monkeypatch.delenv(secret.VARIABLE, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "config/mulligan/secret"


def write(path, text="f" * 32, mode=0o600):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def test_a_path_comes_before_the_environment_and_that_before_the_own_file(own_file, tmp_path, monkeypatch):
    write(own_file, "o" * 32)
    assert secret.load(None) == b"o" * 32
    monkeypatch.setenv(secret.VARIABLE, "e" * 32)
    assert secret.load(None) == b"e" * 32
    assert secret.load(write(tmp_path / "given", "g" * 32 + "\n")) == b"g" * 32


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_secret_is_the_same_from_any_editor(tmp_path, encoding):
    path, lines = write(tmp_path / "given"), ["a secret of two lines", "0123456789abcdef"]
    for ending in ("\n", "\r\n"):
        path.write_bytes("".join(line + ending for line in lines).encode(encoding))
        assert secret.load(path) == "\n".join(lines).encode()


def test_nodes_that_start_at_once_make_one_private_secret(own_file):
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(secret.load, [None] * 8)) == {own_file.read_bytes().strip()}
    assert stat.S_IMODE(own_file.stat().st_mode) == 0o600
    assert list(own_file.parent.iterdir()) == [own_file]


def test_each_new_secret_is_another(own_file):
    first = secret.load(None)
    own_file.unlink()
    assert secret.load(None) != first


@pytest.mark.parametrize("mode", [0o640, 0o620, 0o604, 0o602])
def test_a_file_that_others_can_reach_is_refused(tmp_path, mode):
    with pytest.raises(MulliganError, match="chmod 600"):
        secret.load(write(tmp_path / "given", mode=mode))


def test_a_kubernetes_volume_may_be_readable_by_all(tmp_path):
    write(tmp_path / "..2026_01_01/secret", mode=0o644)
    (tmp_path / "..data").symlink_to("..2026_01_01")
    (tmp_path / "secret").symlink_to("..data/secret")
    assert secret.load(tmp_path / "secret") == b"f" * 32


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("", "under 32"), ("x" * 31 + " \n", "under 32"), ("x" * 70_000, "over 64 KiB")],
    ids=["empty", "short", "long"],
)
def test_what_cannot_be_a_secret_is_refused(tmp_path, monkeypatch, text, complaint):
    with pytest.raises(MulliganError, match=f"given .*{complaint}"):
        secret.load(write(tmp_path / "given", text))
    monkeypatch.setenv(secret.VARIABLE, text)
    with pytest.raises(MulliganError, match=f"{secret.VARIABLE} .*{complaint}"):
        secret.load(None)


def test_a_missing_file_is_not_made_up_for(tmp_path):
    with pytest.raises(MulliganError, match=r"cannot read .*absent: No such file"):
        secret.load(tmp_path / "absent")


def test_a_home_that_cannot_hold_a_secret_names_the_other_ways(tmp_path):
    write(tmp_path / "config")
    with pytest.raises(MulliganError, match=f"cannot make a secret .* --secret-file or {secret.VARIABLE}"):
        secret.load(None)
