"""An autoencoder whose codes are pulled to a standard normal prior by MMD."""

import torch
from torch import Tensor, nn

import fastmmd
from fastmmd.kernels import RationalQuadratic


def penalty(codes: Tensor) -> Tensor:
    """The kernel's heavy tail keeps a pull on codes that are far from the prior."""
    kernel = RationalQuadratic(codes.shape[1] ** 0.5)
    return fastmmd.mmd2(codes, torch.randn_like(codes), kernel=kernel, unbiased=True)


def main() -> None:
    for weight in (0, 10):
        torch.manual_seed(0)
        data = 3 + (torch.rand(2000, 2) @ torch.randn(2, 10)).sin()
        encoder, decoder = (
            nn.Sequential(nn.Linear(a, 32), nn.SiLU(), nn.Linear(32, b)) for a, b in ((10, 2), (2, 10))
        )
        optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 3e-3)
        for _ in range(400):
            codes = encoder(batch := data[torch.randint(len(data), (100,))])
            optimizer.zero_grad()
            ((decoder(codes) - batch).square().mean() + weight * penalty(codes)).backward()
            optimizer.step()
        print(f"weight {weight:2}: MMD² between the codes and the prior is {penalty(encoder(data)):.3f}")


if __name__ == "__main__":
    main()
