"""The commands that save and move a job: `checkpoint`, `suspend`, `resume`, `migrate` and `export`."""

import dataclasses
import json
import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from mulligan import faults, job_folder
from mulligan.cli import flags, nodes
from mulligan.cli.observe import JobDir, Json, client_of
from mulligan.errors import MulliganError, UsageError, say
from mulligan.host import progress
from mulligan.host.memory import format_size
from mulligan.job import build_store
from mulligan.job.settings import Settings
from mulligan.launch import scheduler, wrapper

if TYPE_CHECKING:
    from mulligan.checkpoints.store import Choice, Store
    from mulligan.rpc.client import Client
    from mulligan.rpc.records import Checkpoint
    from mulligan.user.agent.user_store import UserStore


def checkpoint(job_dir: JobDir = None, as_json: Json = False) -> None:
    """Write the whole job to disk. The job goes on."""
    taken = _save(job_dir, suspend=False)
    told = f"saved step {taken['step']} in {taken['path']} ({format_size(taken['bytes'])})"
    print(json.dumps(taken) if as_json else f"{told}; the job stood still for {taken['stall_seconds']:.1f} s")


def suspend(job_dir: JobDir = None, as_json: Json = False) -> None:
    """Write the whole job to disk, and end it. `mulligan resume` continues it."""
    taken = _save(job_dir, suspend=True)
    told = f"suspended step {taken['step']} in {taken['path']} ({format_size(taken['bytes'])})"
    print(json.dumps(taken) if as_json else told)


def migrate(
    rank: Annotated[int | None, typer.Option(metavar="R", help="The rank to move.")] = None,
    gpu: Annotated[
        int | None, typer.Option(metavar="G", help="A free GPU's index; by default a spare.")
    ] = None,
    node: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The spare node for the rank's whole node. Without --rank, the node to move."
        ),
    ] = None,
    job_dir: JobDir = None,
    as_json: Json = False,
) -> None:
    """Move a rank to another GPU, or a node's ranks to another node, while the others wait."""
    for what, number in (("rank", rank or 0), ("GPU", gpu or 0)):
        if not 0 <= number < 2**31:
            raise MulliganError(f"there is no {what} {number}")
    if node is not None:
        if gpu is not None:
            raise UsageError("give either --gpu or --node, not both")
        client = client_of(job_folder.find(job_dir))
        with progress.bar("moving the node", lambda: _share(client, "move_progress")):
            moved = client.migrate_node(node, rank)
        told = f"moved the ranks of {moved['old_node']} to {moved['node']} in {moved['seconds']:.2f} s"
        print(json.dumps(moved) if as_json else told)
        return
    if rank is None:
        raise UsageError("say what to move, with --rank or --node")
    move = client_of(job_folder.find(job_dir)).migrate(rank, gpu)
    told = f"moved rank {rank} from GPU {move['old_gpu']} to GPU {move['gpu']} in {move['seconds']:.2f} s"
    print(json.dumps(move) if as_json else told)


def resume(
    context: typer.Context,
    job_dir: JobDir = None,
    checkpoint_dir: flags.CheckpointDir = None,
    sim_gpus: flags.SimGpus = None,
    spare_gpus: flags.SpareGpus = None,
    snapshot_memory: flags.SnapshotMemory = None,
    snapshot_disk: flags.SnapshotDisk = None,
    spill_dir: flags.SpillDir = None,
    checkpoint_every: flags.CheckpointEvery = None,
    checkpoint_on: flags.CheckpointOn = None,
    metrics: flags.Metrics = None,
    allow_inject: flags.AllowInject = False,
    inject: flags.Inject = None,
    node_rank: nodes.NodeRank = None,
    coordinator: nodes.Coordinator = None,
    secret_file: nodes.SecretFile = None,
    node_name: nodes.NodeName = None,
    spare_nodes: nodes.SpareNodes = None,
    node_timeout: nodes.NodeTimeout = None,
    buddy_memory: nodes.BuddyMemory = None,
    nodes_per_relay: nodes.NodesPerRelay = None,
) -> int:
    """Continue a job from its newest intact checkpoint, with the flags that it had unless they are given."""
    # Any of these may be the job's warning of pre-emption, and must wait until that is known.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2})
    from mulligan.checkpoints import builds, codec
    from mulligan.checkpoints.store import newest_part, part_stores
    from mulligan.launch import handover
    from mulligan.user.agent import user_store

    planned = tuple(map(faults.parse, inject or ()))
    every = None if checkpoint_every is None else flags.interval("--checkpoint-every", checkpoint_every)
    warning = None if checkpoint_on is None else flags.warning_signal(checkpoint_on)
    metrics = None if metrics is None else flags.metrics_address(metrics)
    store, found = _find_store(job_dir, checkpoint_dir)
    given = nodes.NodeFlags(
        None, node_rank, coordinator, node_name, spare_nodes, node_timeout, buddy_memory, nodes_per_relay
    )
    scheduled = scheduler.defaults(os.environ, ())
    part = newest_part(store.path, _jobs_of(found, store), given.rank(scheduled) or 0)
    if found and not (part and given.rank(scheduled)) and job_folder.JobFolder(found).is_live():
        raise MulliganError(f"the job in {found} is still running; `mulligan suspend` ends it")
    choice = cluster = None
    if part:
        handover.to_newest(part_stores(store.path, given.rank(scheduled) or 0), [part.job])
        old = codec.decode(Settings, part.settings)
        cluster = given.settle(scheduled, old.cluster)
        found = found or (old.job_dir.parent if old.job_dir.match("node-*") else old.job_dir)
    elif given != nodes.NodeFlags():
        raise UsageError("this is the checkpoint of a job of one node; leave out the flags for several")
    elif job := user_store.newest_job(store.path, _jobs_of(found, store)):
        flags.check_user_mode(context, planned)
        found = found and found.resolve()
        old = codec.decode(Settings, _return_to_user_job(user_store.UserStore(store.path, job)))
    else:
        if not build_store.is_copy():
            handover.to_newest([store], _jobs_of(found, store))
        choice = _choose(store, found, weights_only=False)
        handover.to(choice.checkpoint)  # If that was damaged, an older one may be of another job.
        builds.check_torch(choice.checkpoint)
        old = codec.decode(Settings, choice.checkpoint.manifest.settings)
    if sim_gpus is not None and old.sim_gpus is None:
        raise UsageError("this job ran on real GPUs, and cannot go on with --sim-gpus")
    sim_gpus = old.sim_gpus if sim_gpus is None else sim_gpus
    spare_gpus = old.spare_gpus if spare_gpus is None else spare_gpus
    flags.check_gpus(sim_gpus, spare_gpus)
    memory, disk, spill_dir = flags.snapshot_room(snapshot_memory, snapshot_disk, spill_dir)

    secret = nodes.take_secret(cluster, secret_file)

    build_store.pin()
    folder = job_folder.claim(found or old.job_dir, cluster.rank if cluster else 0)
    settings = dataclasses.replace(
        old,
        job_dir=folder.path,
        sim_gpus=sim_gpus,
        spare_gpus=spare_gpus,
        snapshot_memory=memory if snapshot_memory else min(memory, old.snapshot_memory),
        snapshot_disk=disk if snapshot_disk else min(disk, old.snapshot_disk),
        spill_dir=spill_dir,
        checkpoint_every=every or old.checkpoint_every,
        checkpoint_on=warning or old.checkpoint_on,
        checkpoint_dir=None if store.path == folder.checkpoints else store.path,
        metrics=metrics or old.metrics,
        allow_inject=allow_inject or old.allow_inject,
        faults=planned,
        cluster=cluster,
    )
    return wrapper.run(settings, folder, old.log_budget, choice, secret)


def follow_live_job(job_dir: Path, node_rank: int) -> None:
    """Switches to the running job's build. A node that joins late may have been upgraded since."""
    try:
        folder = job_folder.find_saved(job_dir)
    except MulliganError:
        return
    if folder.is_live() and folder.journal.exists():
        from mulligan.checkpoints.store import part_stores
        from mulligan.job import journal
        from mulligan.launch import handover

        if jobs := [entry["job"] for entry in journal.read(folder.journal)[:1]]:
            handover.to_newest(part_stores(folder.find_checkpoints(), node_rank), jobs)


def export(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="By default step-N.pt, here.")
    ] = None,
    rank: Annotated[int | None, typer.Option(metavar="R", help="Only this rank's part.")] = None,
    job_dir: JobDir = None,
    checkpoint_dir: flags.CheckpointDir = None,
) -> None:
    """Write the newest intact checkpoint's weights and optimizer state as a file for torch.load."""
    from mulligan.checkpoints.export import assembly
    from mulligan.checkpoints.store import choose_parts, newest_part
    from mulligan.user.agent import user_store

    store, found = _find_store(job_dir, checkpoint_dir)
    if user_store.newest_job(store.path, _jobs_of(found, store)):
        raise MulliganError("`mulligan export` is not for --mode user; have the script save its weights")
    if part := newest_part(store.path, _jobs_of(found, store)):
        checked = progress.Progress()
        with progress.bar("checking the checkpoint", checked.share):
            choices = choose_parts(store.path, part, checked)
    else:
        choices = [_choose(store, found, weights_only=True)]
    for problem in (problem for choice in choices for problem in choice.passed_over.values()):
        say(f"{problem}; an older checkpoint is used")
    with progress.bar("exporting", lambda: None):
        path, step, notes = assembly.export([choice.checkpoint for choice in choices], rank, output)
    for note in notes:
        say(note)
    say(f"exported step {step} to {path}")


def _share(client: "Client", name: Literal["checkpoint_progress", "move_progress"]) -> float | None:
    try:
        return client.status()[name]
    except MulliganError:  # the job has been suspended
        return None


def _save(job_dir: Path | None, suspend: bool) -> "Checkpoint":
    client = client_of(job_folder.find(job_dir))
    with progress.bar("saving the job", lambda: _share(client, "checkpoint_progress")):
        return client.suspend() if suspend else client.checkpoint()


def _choose(store: "Store", job_dir: Path | None, weights_only: bool) -> "Choice":
    checked = progress.Progress()
    with progress.bar("checking the checkpoint", checked.share):
        return store.choose(_jobs_of(job_dir, store), weights_only, checked)


def _return_to_user_job(store: "UserStore") -> object:
    """Enters the folder that its command ran in, and returns its settings. It starts like a new job."""
    choice = store.choose()
    if choice is None:
        raise MulliganError(f"there is no intact checkpoint: {'; '.join(store.damaged.values())}")
    try:
        os.chdir(choice.manifest.working_folder)
    except OSError as error:
        raise MulliganError(f"cannot enter {error.filename}, where the job ran: {error.strerror}") from None
    os.environ["PWD"] = str(choice.manifest.working_folder)
    return choice.manifest.settings


def _jobs_of(job_dir: Path | None, store: "Store") -> list[str]:
    """The jobs that have run in a job folder, if its store may be shared with other jobs."""
    from mulligan.job import journal

    if job_dir is None or store.path == job_folder.JobFolder(job_dir.resolve()).checkpoints:
        return []
    starts = [entry for path in job_dir.glob("journal*.jsonl") for entry in journal.read(path)[:1]]
    return [entry["job"] for entry in starts if "job" in entry]


def _find_store(job_dir: Path | None, checkpoint_dir: Path | None) -> tuple["Store", Path | None]:
    """Also returns the job's folder, if the flags name one."""
    from mulligan.checkpoints.store import Store

    if checkpoint_dir:
        return Store(checkpoint_dir.resolve()), job_dir
    folder = job_folder.find_saved(job_dir)
    return Store(folder.find_checkpoints()), folder.path
