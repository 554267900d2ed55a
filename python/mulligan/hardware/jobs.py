"""The PyTorch programs that the checks run. They know nothing of Mulligan, and print what must not change."""

import hashlib
import os
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from mulligan.hardware.worker import await_file

STEPS = 6
_VOCABULARY, _HEAD_WIDTH = 256, 64
_PAUSE_AFTER = 2


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.dropout = nn.Dropout(0.1)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project(x).unflatten(-1, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        mixed: Tensor = self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        return x + mixed


class _Recogniser(nn.Module):
    """Made of what PyTorch sends to cuDNN."""

    def __init__(self) -> None:
        super().__init__()
        self.see = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.read = nn.LSTM(64, 16, num_layers=2, dropout=0.1, batch_first=True)

    def forward(self, images: Tensor) -> Tensor:
        states: Tensor = self.read(self.see(images).flatten(2))[0]
        return states


def _transformer(width: int = 64, layers: int = 1) -> nn.Module:
    blocks = (_Block(width) for _ in range(layers))
    return nn.Sequential(nn.Embedding(_VOCABULARY, width), *blocks, nn.Linear(width, _VOCABULARY)).cuda()


def _perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)).cuda()


def _text_loss(model: nn.Module, batch: int = 4, context: int = 16) -> Tensor:
    text = torch.randint(_VOCABULARY, (batch, context + 1)).pin_memory().cuda(non_blocking=True)
    with torch.autocast("cuda", torch.bfloat16):
        return functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())


def _backward(loss: Tensor) -> Tensor:
    torch.autograd.backward(loss)
    return loss


def _digest(tensors: Iterable[Tensor]) -> str:
    sha = hashlib.sha256()
    for tensor in tensors:
        sha.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return sha.hexdigest()[:32]


def _begin() -> None:
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)


def _train(
    model: nn.Module, gradients: Callable[[], Tensor], pause: bool = False, clear: bool = True
) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    for step in range(STEPS):
        loss = gradients()
        optimizer.step()
        if clear:
            optimizer.zero_grad()
        print(f"step {step}: loss {loss.item()!r}")
        if pause and step == _PAUSE_AFTER:
            Path("paused").touch()
            await_file(Path("continue"))
    moments = (tensor for state in optimizer.state.values() for tensor in state.values())
    print(f"state {_digest([*model.state_dict().values(), *moments])}")


def operators() -> None:
    _begin()
    x = torch.randn(64, 64).cuda()
    print(f"copy {_digest([x])}")
    print(f"kernel {_digest([x.sin() + 1])}")
    print(f"reduction {x.sum().item()!r}")
    print(f"random {_digest([torch.rand(256, device='cuda')])}")
    print(f"cuBLAS {_digest([x @ x, x.bfloat16() @ x.bfloat16()])}")
    print(f"cuBLASLt {_digest([functional.linear(x, x, x[0])])}")
    print(f"shape from the device {_digest([x.gt(0).nonzero()])}")


def transformer(pause: bool = False) -> None:
    _begin()
    model = _transformer()
    _train(model, lambda: _backward(_text_loss(model)), pause)


def data_parallel() -> None:
    _begin()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("nccl", f"file://{Path('store').absolute()}", rank=rank, world_size=size)
    model = nn.parallel.DistributedDataParallel(_transformer())
    torch.manual_seed(1 + rank)
    _train(model, lambda: _backward(_text_loss(model)))
    dist.destroy_process_group()


def cudnn() -> None:
    _begin()
    model = _Recogniser().cuda()
    _train(model, lambda: _backward(model(torch.randn(4, 3, 8, 8).cuda()).square().mean()))


def math_libraries() -> None:
    """cuFFT, cuSOLVER and cuSPARSE, in every step."""
    _begin()
    model = _perceptron()

    def gradients() -> Tensor:
        x = torch.randn(32, 32).cuda()
        lower = torch.linalg.cholesky(x @ x.T + torch.eye(32, device="cuda"))
        picked = torch.eye(32).flip(0).to_sparse_csr().cuda() @ torch.fft.irfft(torch.fft.rfft(lower))
        return _backward(model(picked).square().mean())

    _train(model, gradients)


def compiled() -> None:
    _begin()
    model = _perceptron()
    loss = torch.compile(lambda x: model(x).square().mean(), fullgraph=True)
    _train(model, lambda: _backward(loss(torch.randn(16, 32).cuda())))


def graphed() -> None:
    _begin()
    model, x, side = _perceptron(), torch.zeros(16, 32, device="cuda"), torch.Stream("cuda")
    cuda: Any = torch.cuda  # its graphs have no annotations
    side.wait_stream(cuda.current_stream())
    with side:
        _backward(model(x).square().mean())
    cuda.current_stream().wait_stream(side)
    model.zero_grad()
    with cuda.graph(graph := cuda.CUDAGraph()):
        loss = _backward(model(x).square().mean())

    def gradients() -> Tensor:
        x.copy_(torch.randn(16, 32))
        graph.replay()
        return loss

    _train(model, gradients, clear=False)


def failed_assertion() -> None:
    try:
        torch.zeros(4, device="cuda")[torch.tensor([9]).cuda()].item()
    except RuntimeError as error:
        print(str(error).splitlines()[0])


def _median_seconds(work: Callable[[], object], count: int) -> float:
    """The first third is left out, as warm-up."""
    times = []
    for _ in range(count):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[count // 3 :])


def timed_steps(width: int, layers: int, context: int, passes: int, steps: int) -> None:
    """With the kernels that PyTorch chooses by default, which need not be deterministic."""
    model = _transformer(width, layers)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> float:
        losses = [_backward(_text_loss(model, 8, context)) for _ in range(passes)]
        optimizer.step()
        optimizer.zero_grad()
        return losses[-1].item()

    print(_median_seconds(step, steps))


def timed_calls(count: int) -> None:
    x = torch.zeros(1, device="cuda")

    def launches() -> None:
        for _ in range(count):
            x.add_(1)
        torch.cuda.synchronize()

    print(_median_seconds(launches, 6) / count)
    print(_median_seconds(x.item, count))
