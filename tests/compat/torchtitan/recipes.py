"""torchtitan has no flags for a run's settings. It takes a function that returns them, like these."""

import os

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.config.parallelism import ParallelismConfig

TOKENS = 128  # with fewer, FlexAttention takes the kernels that are meant for decoding
STEPS, RANKS = int(os.environ["STEPS"]), int(os.environ["WORLD_SIZE"])
SAVE_EVERY = 50


def _short(debug_model, **degrees):
    # Its other attention needs FlashAttention 3 on an H100, which exists only as machine code.
    config = debug_model(TOKENS, parallelism=ParallelismConfig(**degrees), attn_backend="flex")
    config.training.steps = STEPS
    if STEPS >= SAVE_EVERY:
        config.checkpointer = CheckpointManager.Config(interval=SAVE_EVERY)
        config.model.layers = config.model.layers[-1:]  # or the simulator would need hours
    config.training.num_tokens_per_microbatch_per_dp_rank = TOKENS
    if "TORCHDYNAMO_DISABLE" in os.environ:  # FlexAttention can be captured only once it is compiled
        config.training.disable_cuda_graphs = True
    config.debug.seed = 0
    config.debug.deterministic = True  # or it would time kernels to choose among them
    config.metrics.disable_color_printing = True
    return config


def llama_fsdp():
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    return _short(llama3_debugmodel, data_parallel_shard_degree=RANKS)


def llama_hsdp():
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    return _short(llama3_debugmodel, data_parallel_replicate_degree=2, data_parallel_shard_degree=2)


def experts():
    from torchtitan_recipes.tests.models.deepseek_v3 import deepseek_v3_debugmodel

    return _short(deepseek_v3_debugmodel, data_parallel_shard_degree=RANKS, expert_parallel_degree=RANKS)
