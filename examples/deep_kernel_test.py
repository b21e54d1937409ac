"""Learns a kernel on half of the rows, and tests with it on the other half, which keeps the test exact."""

import torch
from torch import Tensor, nn

import fastmmd


def draw(shift: float) -> Tensor:
    """One feature that tells the sets apart, hidden among nine loud ones."""
    return torch.cat([torch.randn(600, 1) + shift, 20 * torch.randn(600, 9)], 1)


def main() -> None:
    torch.manual_seed(0)
    (a_train, a_test), (b_train, b_test) = draw(0).chunk(2), draw(1).chunk(2)
    scale = a_train.std(0)
    network = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 2))
    kernel = fastmmd.kernels.Radial(lambda t: 1 / (1 + t))
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(30):
        optimizer.zero_grad()
        loss = -fastmmd.mmd2(network(a_train / scale), network(b_train / scale), kernel=kernel, unbiased=True)
        loss.backward()
        optimizer.step()

    plain = fastmmd.mmd_test(a_test, b_test, seed=0)
    learned = fastmmd.mmd_test(network(a_test / scale), network(b_test / scale), kernel=kernel, seed=0)
    print(f"plain kernel: p = {plain.pvalue:.3f}\nlearned kernel: p = {learned.pvalue:.3f}")


if __name__ == "__main__":
    main()
