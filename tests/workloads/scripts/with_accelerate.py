"""A classifier under `accelerate launch`, with accumulation, clipping and gathered metrics."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from progress import STEPS, is_time_to_save, say, say_digest
from torch import nn

accelerator = Accelerator(gradient_accumulation_steps=2)
set_seed(0)
# Wide enough for the order of a sum to show in half precision.
model = nn.Sequential(
    nn.Linear(16, 512), nn.LayerNorm(512), nn.GELU(), nn.Linear(512, 512), nn.Dropout(0.1), nn.Linear(512, 4)
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS * accelerator.num_processes)
size = 8 * STEPS * accelerator.num_processes
data = torch.utils.data.TensorDataset(torch.randn(size, 16), torch.randint(4, (size,)))
loader = torch.utils.data.DataLoader(data, batch_size=4, shuffle=True)
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)

for index, (inputs, labels) in enumerate(loader):
    with accelerator.accumulate(model):
        scores = model(inputs)
        loss = nn.functional.cross_entropy(scores, labels)
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        correct = accelerator.gather_for_metrics(scores.argmax(1) == labels).sum()
        say(accelerator.process_index, "step", index // 2, loss.item(), correct.item())
        if is_time_to_save(index // 2):
            accelerator.save_state("saved")
accelerator.save_state("state")
say_digest(accelerator.process_index, accelerator.get_state_dict(model))
accelerator.end_training()
