"""`mulligan run`: from flags to settings."""

import math
import os
from pathlib import Path
from typing import Annotated

import typer

from mulligan import faults, job_folder
from mulligan.cli import flags, move, nodes
from mulligan.errors import UsageError, say
from mulligan.host import disks
from mulligan.host.memory import MIB, format_size
from mulligan.job import build_store
from mulligan.job.settings import (
    DEFAULT_CHECKPOINTS_KEPT,
    DEFAULT_COPY_BUDGET,
    DEFAULT_HANG_TIMEOUT,
    Settings,
    new_job_name,
)
from mulligan.launch import preflight, scheduler, wrapper

_SMALLEST_LOG_BUDGET = 4 * MIB


def run(
    context: typer.Context,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND", help="What you would run without Mulligan.")
    ] = None,
    job_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where the job keeps its socket and journal.")
    ] = None,
    mode: Annotated[
        str,
        typer.Option(
            metavar="transparent|user", help="With a proxy, or with a script that registers its state."
        ),
    ] = "transparent",
    sim_gpus: flags.SimGpus = None,
    spare_gpus: flags.SpareGpus = None,
    hang_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a busy device may make no progress.")
    ] = DEFAULT_HANG_TIMEOUT,
    snapshot_every: Annotated[
        str, typer.Option(metavar="STEPS|auto", help="Steps between snapshots in host memory.")
    ] = "auto",
    snapshot_memory: flags.SnapshotMemory = None,
    snapshot_disk: flags.SnapshotDisk = None,
    spill_dir: flags.SpillDir = None,
    checkpoint_every: flags.CheckpointEvery = None,
    checkpoint_on: flags.CheckpointOn = None,
    checkpoint_dir: flags.CheckpointDir = None,
    keep_checkpoints: Annotated[
        int, typer.Option(metavar="N", help="How many of the job's newest checkpoints to keep.")
    ] = DEFAULT_CHECKPOINTS_KEPT,
    log_budget: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Shared memory for each rank's log; by default up to 2 GiB."),
    ] = None,
    copy_budget: Annotated[
        str,
        typer.Option(
            metavar="SIZE", help="Below this much a step, copy gradients and outputs to the host too."
        ),
    ] = format_size(DEFAULT_COPY_BUDGET),
    max_recoveries: Annotated[
        int | None, typer.Option(metavar="N", help="Stop the job rather than recover more than N times.")
    ] = None,
    no_validate: Annotated[
        bool, typer.Option("--no-validate", help="Do not replay steps to prove that recovery would be exact.")
    ] = False,
    validate_every: Annotated[
        str, typer.Option(metavar="STEPS|auto", help="Steps between replays that check the arithmetic.")
    ] = "auto",
    sdc_every: Annotated[
        str, typer.Option(metavar="STEPS|auto|off", help="Steps between checks for silent corruption.")
    ] = "auto",
    move_stragglers: Annotated[
        bool, typer.Option("--move-stragglers", help="Move a rank whose GPU is steadily slow to a spare.")
    ] = False,
    share_gpus: Annotated[
        bool, typer.Option("--share-gpus", help="With no spare left, put two ranks on one GPU if they fit.")
    ] = False,
    require_protection: Annotated[
        bool, typer.Option("--require-protection", help="Stop the job rather than run it unprotected.")
    ] = False,
    on_bad_gpu: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Run this with MULLIGAN_GPU_UUID and MULLIGAN_XID set."),
    ] = None,
    metrics: flags.Metrics = None,
    allow_inject: flags.AllowInject = False,
    inject: flags.Inject = None,
    nnodes: nodes.Nodes = None,
    node_rank: nodes.NodeRank = None,
    coordinator: nodes.Coordinator = None,
    secret_file: nodes.SecretFile = None,
    node_name: nodes.NodeName = None,
    spare_nodes: nodes.SpareNodes = None,
    node_timeout: nodes.NodeTimeout = None,
    buddy_memory: nodes.BuddyMemory = None,
    nodes_per_relay: nodes.NodesPerRelay = None,
) -> int:
    """Run a training job, and recover it from faults."""
    if mode not in ("transparent", "user"):
        raise UsageError(f"--mode must be transparent or user, not {mode!r}")
    is_user = mode == "user"
    planned = tuple(map(faults.parse, inject or ()))
    if is_user:
        flags.check_user_mode(context, planned)
    flags.check_gpus(sim_gpus, spare_gpus or 0)
    if not 0 < hang_timeout < math.inf:
        raise UsageError(f"--hang-timeout must be a positive number of seconds, not {hang_timeout:g}")
    if max_recoveries is not None and max_recoveries < 0:
        raise UsageError(f"--max-recoveries must be 0 or more, not {max_recoveries}")
    if keep_checkpoints < 1:
        raise UsageError(f"--keep-checkpoints must be 1 or more, not {keep_checkpoints}")
    snapshots = flags.interval("--snapshot-every", snapshot_every)
    validations = flags.interval("--validate-every", validate_every)
    if no_validate and validations != "auto":
        raise UsageError("give either --no-validate or --validate-every, not both")
    if move_stragglers and not spare_gpus:
        raise UsageError("--move-stragglers needs somewhere to move them: add --spare-gpus")
    checks = flags.check_interval(sdc_every)
    checkpoints = None if checkpoint_every is None else flags.interval("--checkpoint-every", checkpoint_every)
    warning = None if checkpoint_on is None else flags.warning_signal(checkpoint_on)
    memory, disk, spill_dir = flags.snapshot_room(snapshot_memory, snapshot_disk, spill_dir)
    log_bytes = None if log_budget is None else flags.size("--log-budget", log_budget, _SMALLEST_LOG_BUDGET)
    copy_bytes = flags.size("--copy-budget", copy_budget)
    metrics = None if metrics is None else flags.metrics_address(metrics)
    resolved = preflight.resolve_command(command or ())
    if sim_gpus is not None or not is_user:
        preflight.check_torch(resolved[0], simulated=sim_gpus is not None)
    checkpoint_dir = checkpoint_dir and flags.writable_folder("--checkpoint-dir", checkpoint_dir)

    scheduled = scheduler.defaults(os.environ, resolved)
    if scheduled.is_requeued and job_dir and scheduler.has_checkpoint(job_dir, scheduled.job):
        status = move.resume(
            context,
            job_dir,
            node_rank=node_rank,
            coordinator=coordinator,
            secret_file=secret_file,
            node_name=node_name,
        )
        return scheduler.requeue_if_warned(status, job_folder.find(job_dir))
    given = nodes.NodeFlags(
        nnodes, node_rank, coordinator, node_name, spare_nodes, node_timeout, buddy_memory, nodes_per_relay
    )
    cluster = None if is_user else given.settle(scheduled)
    build_store.pin()
    if cluster and cluster.rank and job_dir:
        move.follow_live_job(job_dir, cluster.rank)
    secret = nodes.take_secret(cluster, secret_file)
    if cluster and snapshot_memory is None:
        memory //= scheduled.tasks_per_host

    folder = job_folder.claim(job_dir, cluster.rank if cluster else 0)
    settings = Settings(
        job_dir=folder.path,
        command=resolved,
        mode="user" if is_user else "transparent",
        sim_gpus=sim_gpus,
        spare_gpus=spare_gpus or 0,
        hang_timeout=hang_timeout,
        snapshot_every=None if snapshots == "auto" else snapshots,
        snapshot_memory=memory,
        snapshot_disk=disk,
        spill_dir=spill_dir,
        checkpoint_every=checkpoints,
        checkpoint_on=warning,
        checkpoint_dir=checkpoint_dir,
        checkpoints_kept=keep_checkpoints,
        copy_budget=copy_bytes,
        max_recoveries=max_recoveries,
        validate=not no_validate,
        validate_every=None if validations == "auto" else validations,
        sdc_every=checks,
        move_stragglers=move_stragglers,
        require_protection=require_protection,
        on_bad_gpu=on_bad_gpu,
        metrics=metrics,
        allow_inject=allow_inject,
        faults=planned,
        job=scheduled.job or new_job_name(),
        share_gpus=share_gpus,
        cluster=cluster,
    )
    if not (cluster and cluster.rank) and folder.has_checkpoints():
        say("this is a new job; an earlier one's checkpoints stay, and `mulligan resume` takes the newest")
    if (
        (checkpoints or warning or is_user)
        and not (cluster and cluster.rank)
        and disks.is_in_memory(checkpoint_dir or folder.path)
    ):
        say(f"{checkpoint_dir or folder.path} is in memory, which a reboot empties; see --checkpoint-dir")
    status = wrapper.run(settings, folder, log_bytes, secret=secret)
    return scheduler.requeue_if_warned(status, folder) if scheduled.job else status
