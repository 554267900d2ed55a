"""Defaults from a scheduler's variables. tests/slurm holds them against the real Slurm."""

import re

import pytest

from mulligan.errors import UsageError
from mulligan.launch.scheduler import Defaults, defaults, requeue

TRAIN = ["python", "train.py"]
BATCH = {"SLURM_JOB_ID": "41", "SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_JOB_NODELIST": "gpu[1-4]"}
STEP = BATCH | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_PROCID": "3",
    "SLURM_STEP_NODELIST": "gpu[3-4]",
}


def place(environment):
    found = defaults(environment, TRAIN)
    return found.nnodes, found.node_rank, found.coordinator


def test_without_a_scheduler_there_are_no_defaults():
    assert defaults({"PET_NNODES": "", "SLURM_CONF": "slurm.conf"}, TRAIN) == Defaults()


def test_every_task_of_a_step_is_a_node():
    nnodes, rank, coordinator = place(STEP | {"PET_NNODES": "2"})
    assert (nnodes, rank) == (4, 3) and re.fullmatch(r"gpu3:2[0-8]\d\d\d", coordinator)
    assert place(STEP | {"SLURM_PROCID": "0"}) == (4, 0, coordinator)
    for other in ({"SLURM_JOB_ID": "42"}, {"SLURM_STEP_ID": "1"}):
        assert place(STEP | other)[2] != coordinator


@pytest.mark.parametrize("environment", [BATCH, STEP | {"SLURM_STEP_ID": "4294967290"}])
def test_a_batch_script_or_the_shell_of_salloc_is_one_node(environment):
    assert place(environment) == (1, 0, None)


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("a", "a"), ("b.x,a", "b.x"), ("n[008-011,3],m", "n008"), ("r[2,4]-n[1-3]x,r5", "r2-n1x")],
)
def test_the_coordinator_is_on_the_first_host(hosts, first):
    assert place(STEP | {"SLURM_STEP_NODELIST": hosts})[2].startswith(f"{first}:")


@pytest.mark.parametrize(
    "line",
    [
        "torchrun --node-rank {0} --master_addr=gpu{0} --master-port 2950{0} train.py",
        "torchrun --rdzv_id {0} --rdzv-endpoint gpu{0}:29400 train.py",
        "accelerate launch --machine_rank {0} --main_process_ip gpu{0} train.py",
        "env RANK={0} PET_NODE_RANK={0} python train.py --dist-url tcp://gpu{0}",
    ],
)
def test_a_job_keeps_its_name_on_every_task_and_after_a_requeue(line):
    again = STEP | {"SLURM_PROCID": "1", "SLURM_STEP_ID": "5", "SLURM_RESTART_COUNT": "1"}
    for words in (str.split, lambda text: ["sh", "-c", text]):
        first, second = defaults(STEP, words(line.format(3))), defaults(again, words(line.format(1)))
        assert first.job == second.job and re.fullmatch(r"[\w-]+", first.job)
        assert (first.is_requeued, second.is_requeued) == (False, True)


def test_other_jobs_have_other_names():
    others = [{}, {"SLURM_JOB_ID": "42"}, {"SLURM_CLUSTER_NAME": "../b"}]
    others += [{"SLURM_ARRAY_JOB_ID": "41", "SLURM_ARRAY_TASK_ID": task} for task in "01"]
    names = [defaults(STEP | other, TRAIN).job for other in others]
    names += [
        defaults(STEP, [*TRAIN, *more]).job for more in (["--lora-rank", "4"], ["--lora-rank", "\udcff"])
    ]
    assert len(set(names)) == len(names)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("NNODES=2 NODE_RANK=1 MASTER_ADDR=job-0.job MASTER_PORT=23456", (2, 1, "job-0.job:23457")),
        ("NNODES=3:3 RDZV_ENDPOINT=a MASTER_ADDR=b", (3, None, "a:29401")),
        ("RDZV_ENDPOINT=[fd00::1]:65535", (None, None, "[fd00::1]:65534")),
        ("MASTER_ADDR=fd00::1", (None, None, "[fd00::1]:29501")),
        ("NNODES=1 RDZV_ENDPOINT=localhost:0", (1, None, None)),
    ],
)
def test_torchruns_variables(variables, expected):
    environment = dict(f"PET_{each}".split("=") for each in variables.split())
    assert place(environment) == place(BATCH | environment) == expected


@pytest.mark.parametrize(
    "wrong",
    [
        *({"PET_NNODES": text} for text in ("2:4", "0", "two", "1:1:1", "²")),
        {"PET_NODE_RANK": "2", "PET_NNODES": "2"},
        {"PET_MASTER_PORT": "70000", "PET_MASTER_ADDR": "a"},
        *({"PET_RDZV_ENDPOINT": text} for text in ("a:b", "a:70000", ":1")),
        {"SLURM_JOB_ID": "../x"},
        *({"SLURM_PROCID": text} for text in ("4", "-1", "")),
        *({"SLURM_STEP_NODELIST": text} for text in ("", "n[1-", "n[]")),
        {"SLURM_RESTART_COUNT": "x"},
    ],
    ids=str,
)
def test_nonsense_is_refused_by_name(wrong):
    name = next(iter(wrong))
    with pytest.raises(UsageError, match=name):
        defaults(STEP | wrong if name.startswith("SLURM") else wrong, TRAIN)


def test_requeue_names_one_array_task_and_says_why_it_failed(tmp_path):
    environment = BATCH | {"PATH": str(tmp_path), "SLURM_ARRAY_JOB_ID": "41", "SLURM_ARRAY_TASK_ID": "7"}
    assert requeue({}) == "this is not a Slurm job"
    assert requeue(environment) == "cannot run scontrol: No such file or directory"
    (tmp_path / "scontrol").touch(0o700)
    for script, answer in (
        ('echo "no $*" >&2; exit 1', "no requeue 41_7"),
        ("echo JobState=RUNNING Restarts=0", None),
        ("[ $1 = show ] || kill $$", None),
        ("kill $$", "Slurm is already ending the job"),
        ("echo JobState=COMPLETING Restarts=0", "Slurm is already ending the job"),
        ("echo JobState=COMPLETING Restarts=1; [ $1 = show ]", None),
    ):
        (tmp_path / "scontrol").write_text(f"#!/bin/sh\n{script}\n")
        assert requeue(environment) == answer
