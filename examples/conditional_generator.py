"""Learns p(x | y), both its mean and its spread, with CMMD as the only loss."""

import torch
from torch import Tensor, nn

import fastmmd


def mean_and_deviation(y: Tensor) -> tuple[Tensor, Tensor]:
    return torch.sin(2 * y), 0.3 + 0.1 * y


def main() -> None:
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 1))

    def generate(conditions: Tensor) -> Tensor:
        return network(torch.cat([conditions, torch.randn_like(conditions)], -1))

    steps = 1500
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        y = 4 * torch.rand(64, 1) - 2
        mean, deviation = mean_and_deviation(y)
        x = mean + deviation * torch.randn_like(y)
        # Two draws for each condition stop the loss from rewarding a generator without spread.
        loss = fastmmd.cmmd(x, y, generate(y.expand(2, -1, -1)))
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
