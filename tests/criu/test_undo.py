"""What a job does to its files after a checkpoint is taken back, and nothing is lost on the way."""

import contextlib
import os
import queue
import random
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

from mulligan.criu import copies
from mulligan.errors import CriuError, MulliganError
from mulligan.host.memory import GIB, MIB
from mulligan.job_folder import JobFolder
from mulligan.undo import recorder, rollback
from mulligan.undo.undo_log import UndoLog
from tests.criu.conftest import Job
from tests.harness.symbols import SHIM
from tests.harness.tiers import variations

LARGE = copies.LARGEST_COPY + MIB
UNSAMPLED = 100_000
"""An offset in a large file that its fingerprint does not cover."""


class Node:
    """A puppet with the shim, in a folder of its own, and an agent's undo log."""

    def __init__(self, job, work, checkpoints, output=None):
        self.job, self.work, self.folder = job, work, JobFolder(job.folder / "job")
        self.folder.path.mkdir()
        job.aside = self.folder.rewound
        self._checkpoints, self._output = checkpoints, {1: output} if output else {}
        self._dumps, self.stops = {}, queue.SimpleQueue()
        self.new_agent()
        job.start(self._output, {"LD_PRELOAD": str(SHIM), "MULLIGAN_JOB_DIR": str(self.folder.path)})
        job.ask(f"import ctypes, shutil, sqlite3; from pathlib import Path; os.chdir({str(work)!r})")
        job.ask("def sh(command): subprocess.run(command, shell=True, check=True)")
        self.ask = job.ask

    def new_agent(self):
        self.undo_log = UndoLog(
            self.folder, {str(fd): ours for fd, ours in self._output.items()}, self.stops.put
        )
        self.undo_log.keep_in(self._checkpoints, "job")
        self.job.stack.callback(self.undo_log.close)

    def checkpoint(self):
        """Returns its number, and the files as they were."""
        number = len(self._dumps) + 1
        self._dumps[number] = folder = self.job.new_folder()
        with self.job.freezing(folder) as frozen:
            frozen.save(self.undo_log.began)
            self.undo_log.mark(number, frozen)
            return number, state(self.work)

    def rewind(self, number):
        """Returns the files as the restored processes find them."""
        self.job.crash()
        self.undo_log.go_back(number, self._dumps[number])
        with self.job.restoring(self._dumps[number], self._output) as restored:
            self.job.child, self.job.root = restored.child, restored.root
            self.undo_log.listen()
            return state(self.work)

    def kept_bytes(self):
        """That are copies, and not further names or the files themselves."""
        folders = [self._checkpoints, *self._dumps.values()]
        files = [path for folder in folders for path in folder.rglob("*") if path.suffix != ".img"]
        return sum(path.stat().st_blocks * 512 for path in files)


def state(folder):
    def describe(path):
        mode = path.lstat().st_mode
        content = path.read_bytes() if stat.S_ISREG(mode) and path.stat().st_size < GIB else None
        return mode, os.readlink(path) if path.is_symlink() else hash(content)

    paths = (Path(above, name) for above, folders, files in os.walk(folder) for name in (*folders, *files))
    return {str(path.relative_to(folder)): describe(path) for path in paths}


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def node(job, work):
    return Node(job, work, job.folder / "checkpoints")


def test_every_kind_of_change_is_taken_back_and_can_be_made_again(node, capfd):
    node.ask("""
        import logging.handlers, multiprocessing.shared_memory, _posixshmem
        for folder in ('saved/1/deep', 'saved/2', 'moved/inner', 'emptied'): os.makedirs(folder)
        for name in '''saved/1/deep/model saved/2/model moved/inner/file emptied/file rows replaced rewritten
                       cut edited stream linked left right read'''.split():
            Path(name).write_text(f'old {name}')
        os.chmod('saved/1', 0o750); os.utime('saved/1', (5, 5)); os.mkfifo('pipe'); os.link('linked', 'alias')
        os.symlink('1', 'saved/latest'); os.symlink('nowhere', 'dangling')
        log = logging.Logger('log')
        log.addHandler(logging.handlers.RotatingFileHandler('log', maxBytes=12, backupCount=3))
        for line in range(7): log.info(f'old {line}')
        base = sqlite3.connect('base'); base.execute('pragma journal_mode=wal')
        base.execute('create table t(x)')
        with sqlite3.connect('closed') as closed: closed.execute('create table t(x)')
        closed.close()
        reading, libc, shared = open('read'), ctypes.CDLL(None), '/mulligan-test-' + os.urandom(8).hex()
        libc.fopen.restype = ctypes.c_void_p
    """)
    node.job.stack.callback(Path("/dev/shm" + node.ask("shared")).unlink, missing_ok=True)
    changes = """
        os.makedirs('saved/3/deep'); open('saved/3/deep/model', 'x').write('new model')
        shutil.rmtree('saved/1'); os.remove('saved/latest'); os.symlink('3', 'saved/latest')
        os.rename('moved', 'saved/3/moved'); open('saved/latest/moved/inner/file', 'r+').write('new')
        os.remove('emptied/file'); os.rename('saved/2', 'emptied'); os.symlink('3', 'saved/2')
        with open('rows', 'a') as rows: rows.write('new row')
        with tempfile.NamedTemporaryFile('w', dir='.', delete=False) as file: file.write('new')
        os.replace(file.name, 'replaced')
        for name in ('rewritten', 'dangling', 'alias'): Path(name).write_text('new')
        os.remove('linked'); os.truncate('cut', 2); os.remove('pipe'); os.remove('read')
        assert libc.renameat2(-100, b'left', -100, b'right', 2) == 0
        stream = ctypes.c_void_p(libc.fopen(b'stream', b'w')); libc.fputs(b'new', stream); libc.fclose(stream)
        sh('sed -i s/old/new/ edited && echo more >> rows && cp rows copy && mv copy copied && mkfifo fifo')
        if not (child := os.fork()): Path('forked').touch(exist_ok=False); os._exit(0)
        os.waitpid(child, 0)
        for line in range(9): log.info(f'new {line}')
        with base: base.execute('insert into t values (1)')
        with sqlite3.connect('closed') as closed: closed.execute('insert into t values (1)')
        with socket.socket(socket.AF_UNIX) as listener: listener.bind('socket')
        os.close(_posixshmem.shm_open(shared, os.O_CREAT | os.O_EXCL | os.O_RDWR))
        [each.execute('select count(*) from t').fetchone()[0] for each in (base, closed)]
    """
    number, before = node.checkpoint()
    for is_resumed in (False, True):
        assert node.ask(changes) == [1, 1]
        if is_resumed:
            node.new_agent()
        assert node.rewind(number) == before
    assert (node.work / "saved/1").stat().st_mtime == 5
    assert (node.work / "rewritten").stat().st_nlink == (node.work / "replaced").stat().st_nlink == 1
    rewound = node.folder.rewound
    assert (rewound / "3/deep/model").read_text() == "new model"
    assert (rewound / "rows.from-8").read_text() == "new rowmore\n"
    assert str(rewound.with_suffix(".txt")) in capfd.readouterr().err
    assert f"{node.work}/saved/3 was not there at the checkpoint, and is now {rewound}/3\n" in (
        rewound.with_suffix(".txt").read_text()
    )


RANDOM_CHANGES = """
    import random
    def change(seed, count):
        choose = random.Random(seed).choice
        def name(): return '/'.join(choose('abc') for _ in range(choose([1, 1, 2, 2, 3])))
        def write(mode):
            held.append(file := open(name(), mode, 0))
            file.write(choose([b'x', b'yy', b'zzz']))
        for _ in range(count):
            try:
                choose([
                    lambda: write(choose(['wb', 'ab', 'r+b', 'xb'])), lambda: write('ab'),
                    lambda: os.mkdir(name()),
                    lambda: os.makedirs(name()), lambda: os.rename(name(), name()), lambda: os.remove(name()),
                    lambda: os.rename(name(), name()), lambda: shutil.rmtree(name()),
                    lambda: os.symlink(choose('abc'), name()), lambda: os.truncate(name(), 1),
                    lambda: held and choose(held).write(b'held'),
                ])()
            except OSError: pass
            held[:] = [file for file in held[-3:] if os.fstat(file.fileno()).st_nlink]
    held = []
"""


@pytest.mark.parametrize("seed", [0, *variations(*range(1, 20))])
def test_random_changes_are_taken_back_to_any_checkpoint(node, seed):
    node.ask(RANDOM_CHANGES)
    choose, checkpoints = random.Random(seed), []
    for _ in range(4):
        node.ask(f"change({choose.random()}, 60)")
        checkpoints.append(node.checkpoint())
    for index in (3, 3, 1, 1, 0):
        node.ask(f"change({choose.random()}, 150)")
        number, before = checkpoints[index]
        assert state(node.work) != before
        assert node.rewind(number) == before
    with pytest.raises(MulliganError, match="taken back to an older checkpoint"):
        node.rewind(checkpoints[3][0])


def test_a_checkpoint_may_fall_within_a_change(node):
    node.ask("""
        def churn():
            global turns
            while not is_over:
                os.mkdir(f'made-{turns + 1}'); os.rename(f'file-{turns}', f'file-{turns + 1}')
                os.rmdir(f'made-{turns}')
                turns += 1
        def await_turns():
            goal = turns + 20
            while turns < goal and thread.is_alive(): time.sleep(0.001)
            return thread.is_alive()
        turns, is_over = 0, False
        os.mkdir('made-0'); Path('file-0').write_text('old')
        (thread := threading.Thread(target=churn)).start()
    """)
    for _ in range(3):
        number, before = node.checkpoint()
        for _ in range(2):
            assert node.ask("await_turns()")
            assert node.rewind(number) == before


@pytest.mark.parametrize("is_in_memory", [True, *variations(False)])
def test_large_files_come_back_and_only_those_changed_in_place_are_copied(job, work, is_in_memory):
    """The job's folder and its checkpoints are on the file system of its files, or on another."""
    checkpoints = job.folder / "checkpoints"
    if is_in_memory:
        checkpoints = Path(job.stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
    node = Node(job, work, checkpoints)
    node.ask(f"""
        for name in ('deleted', 'replaced', 'saved again', 'renamed', 'appended', 'mapped', 'updated'):
            Path(name).write_bytes(name[0].encode() * {LARGE})
        logs = [open(name, 'wb', 0) for name in ('log', 'patched', 'cut')]
        for log in logs: log.write(b'x' * {LARGE})
        with open('mapped', 'r+b') as file: table = mmap.mmap(file.fileno(), 0)
        table[{UNSAMPLED}] = 1
    """)
    inodes = {name: (work / name).stat().st_ino for name in ("deleted", "replaced", "saved again", "renamed")}
    number, before = node.checkpoint()
    assert node.kept_bytes() // LARGE == 1
    for _ in range(2):
        node.ask(f"""
            table[{UNSAMPLED}] += 1
            os.remove('deleted'); os.rename('renamed', 'other'); Path('saved again').write_text('new')
            Path('new').write_text('new'); os.replace('new', 'replaced')
            with open('appended', 'a') as file: file.write('new')
            with open('updated', 'r+b') as file: file.seek({UNSAMPLED}); file.write(b'new')
            for log in logs: log.write(b'new')
            logs[1].seek({UNSAMPLED}); logs[1].write(b'new'); logs[2].truncate(5)
        """)
        assert node.rewind(number) == before
        assert inodes == {name: (work / name).stat().st_ino for name in inodes}
    assert (node.folder.rewound / f"log.from-{LARGE}").read_text() == "new"

    node.ask("os.remove('deleted')")
    kept = [*checkpoints.rglob("*"), *(p for each in work.parents for p in each.glob(".mulligan-*/undo/*"))]
    (kept,) = [path for path in kept if path.stat().st_ino == inodes["deleted"]]
    node.undo_log.expire([number, newer := node.checkpoint()[0]])
    assert kept.exists()
    node.undo_log.expire([newer])
    assert not kept.exists()
    for folder in (kept.parent, kept.parents[1]) if is_in_memory else ():
        with contextlib.suppress(OSError):
            folder.rmdir()


@pytest.mark.parametrize("is_open", [False, True])
def test_a_dataset_is_not_copied_and_a_write_to_it_refuses_the_rewind(job, work, is_open):
    with open(work / "dataset", "wb") as file:
        file.write(b"x" * LARGE)
        file.truncate(2 * GIB)
    os.utime(work / "dataset", (5, 5))
    node = Node(job, work, job.folder / "checkpoints")
    opening = "with open('dataset', 'r+b') as file: data = mmap.mmap(file.fileno(), 0)"
    node.ask(opening if is_open else "None")
    number, before = node.checkpoint()
    node.ask(f"{opening}\ndata[{UNSAMPLED}]")
    assert node.rewind(number) == before and node.kept_bytes() < MIB
    node.ask(f"{opening}\ndata[{UNSAMPLED}] = 1; Path('new').touch()")
    with pytest.raises((MulliganError, CriuError), match=f"{work}/dataset has changed"):
        node.rewind(number)
    assert (work / "new").exists()


def test_a_full_disk_gets_its_room_and_the_rewind_is_refused(node, monkeypatch):
    node.ask("Path('old').write_text('old')")
    number, _ = node.checkpoint()
    monkeypatch.setattr(recorder.shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(1, 1, 0))
    node.ask("os.remove('old')")
    with pytest.raises(MulliganError, match=f"deleted or replaced {node.work}/old, and the disk had no room"):
        node.rewind(number)
    shutil.rmtree(node.job.folder / "checkpoints/undo-job")  # as the message says
    assert node.rewind(number) == {}


def test_what_others_wrote_is_left_or_moved_aside_and_the_output_keeps_its_lines(job, work, capfd):
    output = job.keep(os.open(job.folder / "slurm.out", os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    node = Node(job, work, job.folder / "checkpoints", output)
    node.ask("Path('rows').write_text('old')")
    number, _ = node.checkpoint()
    node.ask(
        "sh('echo row >> rows; echo one >> /dev/stdout; echo two >> ../slurm.out; rm -f stop; mkdir made')"
    )
    for name in ("rows", "stop", "made/notes"):
        (work / name).write_text("theirs")
    assert node.rewind(number).keys() == {"rows", "stop"}
    assert (job.folder / "slurm.out").read_text() == "one\ntwo\n"
    said = capfd.readouterr().err
    for name in ("rows", "made/notes"):
        assert (node.folder.rewound / name).read_text() == "theirs"
        assert f"{node.folder.rewound / name.split('/')[0]}\n" in said


def test_a_loaders_folder_of_sockets_on_another_file_system_is_moved_aside(node):
    home = Path(node.job.stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
    number, _ = node.checkpoint()
    node.ask(f"os.mkdir('{home}/{home.name}'); socket.socket(socket.AF_UNIX).bind('{home}/{home.name}/end')")
    node.rewind(number)
    kept = Path(f"/dev/shm/.mulligan-{os.geteuid()}/rewound", home.name)
    assert not list(home.iterdir()) and (kept / "end").is_socket()
    shutil.rmtree(kept)
    with contextlib.suppress(OSError):
        kept.parent.rmdir()
        kept.parents[1].rmdir()


def test_a_rollback_that_was_cut_short_is_made_again(node, monkeypatch):
    node.ask("for name in 'abc': Path(name).write_text(name)")
    number, before = node.checkpoint()
    node.ask("os.mkdir('d'); os.rename('a', 'd/a'); os.rename('b', 'a'); os.rename('c', 'b')")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(rollback.Rollback, "_make", lambda *_: 1 / 0)
        node.rewind(number)
    node.new_agent()
    assert node.rewind(number) == before


def test_nodes_that_share_a_folder_go_back_together(job, work):
    (job.folder / "second").mkdir()
    jobs = job, Job(job.criu, job.folder / "second", job.stack)
    nodes = [Node(each, work, job.folder / f"checkpoints/node-{seat}") for seat, each in enumerate(jobs)]
    nodes[0].ask("Path('rows').write_text('old')")
    (number, before), _ = [node.checkpoint() for node in nodes]
    nodes[1].ask("sh('echo 1 >> rows; mkdir unfinished; echo 1 > unfinished/shard')")
    nodes[0].ask("sh('echo 0 >> rows; mv unfinished saved')")
    for node in nodes:
        node.job.crash()
    assert [node.rewind(number) for node in nodes[::-1]] == [before, before]


# Like safetensors 0.8, it renames by a system call of its own.
SAFETENSORS = """
import ctypes, os
def serialize_file(tensor_dict, filename, metadata=None):
    with open('.tmp', 'x') as file: file.write(tensor_dict)
    renameat2 = {'x86_64': 316, 'aarch64': 276}[os.uname().machine]
    assert ctypes.CDLL(None).syscall(renameat2, -100, b'.tmp', -100, os.fsencode(filename), 0) == 0
"""


@pytest.mark.parametrize("first", ["pass", *variations("import safetensors")])
def test_what_safetensors_saves_is_taken_back(node, first):
    (node.job.folder / "safetensors.py").write_text(SAFETENSORS)
    node.ask(f"""
        sys.path.insert(0, {str(node.job.folder)!r}); {first}
        from mulligan.hooks import saves; saves.install()
        from safetensors import serialize_file
        serialize_file('old', 'best')
    """)
    number, before = node.checkpoint()
    node.ask("serialize_file('new', 'best'); serialize_file('new', Path('last'), metadata={})")
    assert node.rewind(number) == before
