"""Trains an ensemble that forecasts a noisy, chaotic system, with the energy score as the only loss."""

import torch
from torch import Tensor, nn

import fastmmd


def advance(state: Tensor) -> Tensor:
    """A quarter of a time unit of the Lorenz-96 weather model, with random forcing."""
    for _ in range(25):
        change = (state.roll(-1, 1) - state.roll(2, 1)) * state.roll(1, 1) - state + 8
        state = state + 0.01 * change + 0.1 * torch.randn_like(state)
    return state


def main() -> None:
    torch.manual_seed(0)
    today = advance(advance(advance(4 * torch.randn(22_000, 6))))
    today, tomorrow = today / 4, advance(today) / 4
    network = nn.Sequential(nn.Linear(12, 96), nn.SiLU(), nn.Linear(96, 96), nn.SiLU(), nn.Linear(96, 6))

    def forecast(states: Tensor, members: int) -> Tensor:
        states = states.expand(members, -1, -1)
        return states + network(torch.cat([states, torch.randn_like(states)], 2))

    steps = 1200
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        rows = torch.randint(20_000, (64,))
        # The score is fair, so four members are enough to learn the spread of a large ensemble.
        loss = fastmmd.kernel_score(tomorrow[rows], forecast(today[rows], 4)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

    today, tomorrow = today[20_000:], tomorrow[20_000:]
    ensemble = forecast(today, 200).detach()
    low, high = ensemble.quantile(torch.tensor([0.05, 0.95]), 0)
    print(f"CRPS of no change:     {(today - tomorrow).abs().mean():.3f}")
    print(f"CRPS of the ensemble:  {fastmmd.kernel_score(tomorrow, ensemble, batch_dims=2).mean():.3f}")
    print(f"share within its 90%:  {((low < tomorrow) & (tomorrow < high)).float().mean():.3f}")


if __name__ == "__main__":
    main()
