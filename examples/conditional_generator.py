"""Learns p(x | y), both its mean and its spread, with CMMD as the only loss."""

import torch
from torch import Tensor, nn

import fastmmd


def mean_and_deviation(y: Tensor) -> tuple[Tensor, Tensor]:
    return torch.sin(2 * y), 0.3 + 0.1 * y


def main() -> None:
    torch.manual_seed(0)
    y = 4 * torch.rand(100, 64, 1) - 2  # 100 fixed mini-batches of 64
    mean, deviation = mean_and_deviation(y)
    x = mean + deviation * torch.randn_like(y)
    weights = fastmmd.cmmd_weights(y, y_sigmas=0.3, ridge=1.0, batch_dims=1)  # solved once

    network = nn.Sequential(nn.Linear(2, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 1))

    def generate(conditions: Tensor) -> Tensor:
        return network(torch.cat([conditions, torch.randn_like(conditions)], 1))

    steps = 2000
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        batch = step % len(x)
        loss = fastmmd.cmmd(
            x[batch], y[batch], generate(y[batch]), sigmas=(0.1, 0.3, 1), weights=weights[batch]
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

    print("    y   mean   true  spread  true")
    for value in torch.linspace(-1.5, 1.5, 5):
        samples = generate(value.expand(4000, 1)).detach()
        mean, deviation = mean_and_deviation(value)
        print(f"{value:5.2f} {samples.mean():6.2f} {mean:6.2f} {samples.std():6.2f} {deviation:6.2f}")


if __name__ == "__main__":
    main()
