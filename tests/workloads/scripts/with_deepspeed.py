"""ZeRO at the stage given, in bf16, under DeepSpeed's launcher."""

import argparse

import deepspeed
import torch
from progress import STEPS, is_time_to_save, say, say_digest
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--stage", type=int)
parser.add_argument("--local_rank", type=int)
stage = parser.parse_args().stage

zero = {"stage": stage, "reduce_bucket_size": 65536, "allgather_bucket_size": 65536, "overlap_comm": True}
if stage == 3:
    zero |= {"stage3_prefetch_bucket_size": 65536, "stage3_param_persistence_threshold": 64}
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "torch_adam": True}},
    "zero_optimization": zero,
}
torch.manual_seed(0)
# Wide enough for the order of a sum to show in half precision.
wide = nn.Linear(16, 512), nn.LayerNorm(512), nn.GELU(), nn.Linear(512, 512)
model = nn.Sequential(*wide, nn.Dropout(0.1), nn.Linear(512, 8))
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
data = torch.Generator().manual_seed(engine.global_rank)
for step in range(STEPS):
    inputs = torch.randn(4, 16, generator=data).to(engine.device, torch.bfloat16)
    labels = torch.randint(8, (4,), generator=data).to(engine.device)
    loss = nn.functional.cross_entropy(engine(inputs).float(), labels)
    engine.backward(loss)
    engine.step()
    say(engine.global_rank, "step", step, loss.item())
    if is_time_to_save(step):
        engine.save_checkpoint("saved")
weights = [deepspeed.utils.safe_get_full_fp32_param(parameter) for parameter in model.parameters()]
assert all(map(torch.is_tensor, weights))
say_digest(engine.global_rank, weights)
torch.distributed.destroy_process_group()
