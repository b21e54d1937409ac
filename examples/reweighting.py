"""Weights a biased sample to match a target, and so corrects the mean of an outcome seen in the sample."""

import torch

import fastmmd


def main() -> None:
    torch.manual_seed(0)
    sample, target = torch.randn(400, 2), 0.7 * torch.randn(400, 2) + 0.7
    logits = torch.zeros(len(sample), requires_grad=True)
    optimizer = torch.optim.Adam([logits], 0.1)
    for _ in range(60):
        optimizer.zero_grad()
        fastmmd.mmd2(sample, target, a_weights=logits.exp(), sigmas="median").backward()
        optimizer.step()

    outcome = sample.sum(1)
    print(f"sample: {outcome.mean():.2f}\nweighted: {logits.softmax(0) @ outcome:.2f}")
    print(f"target: {target.sum(1).mean():.2f}")


if __name__ == "__main__":
    main()
