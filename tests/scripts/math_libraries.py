"""A loop for each use of cuDNN, cuFFT, cuSOLVER and cuSPARSE: `math_libraries.py CASE [cpu]`.

Each trains one weight through the library's operator, and prints every loss.
"""

import sys

import torch
import training as t
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence

DEVICE = "cpu" if "cpu" in sys.argv else t.DEVICE


def random(*shape):
    return torch.randn(*shape).to(DEVICE)


def convolution():
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 2, 2, stride=2)
    model = nn.Sequential(*layers).to(DEVICE, memory_format=torch.channels_last)
    return model, lambda step: model.train(step != 4)(random(2, 3, 6 + step % 2, 6))


def recurrent(dropout=0.0):
    model = nn.LSTM(4, 6, num_layers=2, bidirectional=True, dropout=dropout).to(DEVICE)
    return model, lambda step: model(pack_padded_sequence(random(3, 2, 4), [3, 1 + step % 2]))[0].data


def recurrent_dropout():
    return recurrent(0.3)


def attention():
    model = nn.Linear(8, 3 * 16).to(DEVICE)

    def attend(_):
        with sdpa_kernel(SDPBackend.MATH if DEVICE == "cpu" else SDPBackend.CUDNN_ATTENTION):
            heads = model(random(2, 2, 8, 8)).half().chunk(3, -1)
            return functional.scaled_dot_product_attention(*heads, is_causal=True, scale=0.3).float()

    return model, attend


def through(operator):
    model = nn.Linear(6, 6).to(DEVICE)
    return model, lambda _: operator(model(random(6, 6)))


def ctc():
    labels = torch.tensor([1, 2, 2], dtype=torch.int32)
    return through(lambda x: functional.ctc_loss(x.view(3, 2, 6).log_softmax(2), labels, [3, 3], [2, 1]))


def sampler():
    grid = random(1, 3, 3, 2).tanh()
    return through(lambda x: functional.grid_sample(x.view(1, 1, 6, 6), grid, align_corners=True))


def fourier():
    return through(lambda x: torch.fft.irfft(torch.fft.fft(torch.fft.rfft(x), dim=0)))


def solvers():
    def solve(x):
        definite = x @ x.T + torch.eye(6, device=DEVICE)
        parts = torch.linalg.cholesky(definite), torch.linalg.eigvalsh(definite), torch.linalg.svdvals(x)
        return torch.cat([part.flatten() for part in (*parts, torch.linalg.qr(x).R.abs())])

    return through(solve)


def sparse():
    matrix = torch.randn(6, 6).relu()
    rows, blocks = matrix.to_sparse_csr().to(DEVICE), matrix.to_sparse_bsr(2).to(DEVICE)

    def multiply(x):
        given = x.detach()
        sampled = torch.sparse.sampled_addmm(rows, given, given).values().sum()
        return x * (rows @ given + rows @ given[0] + blocks @ given[0] + sampled / 10)

    return through(multiply)


t.start()
model, forward = globals()[sys.argv[1]]()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(t.STEPS):
    loss = forward(step).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    t.report(step, loss)
t.finish(model)
