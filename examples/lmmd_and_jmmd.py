"""Two domain-adaptation losses that also look at the classes: class-wise (LMMD) and joint (JMMD)."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

import fastmmd


def lmmd(source: Tensor, labels: Tensor, target: Tensor, probabilities: Tensor, sigma: float) -> Tensor:
    """The mean of each class's MMD², with target rows weighted by their predicted probability of it."""
    classes, present = probabilities.shape[1], labels.unique()
    weights = one_hot(labels, classes).T[present], probabilities.detach().T[present]
    sets = source.expand(len(present), -1, -1), target.expand(len(present), -1, -1)
    return fastmmd.mmd2(*sets, a_weights=weights[0], b_weights=weights[1], sigmas=sigma, batch_dims=1).mean()


def jmmd(source_layers: list[Tensor], target_layers: list[Tensor], sigmas: list[float]) -> Tensor:
    """A product of Gaussians on several layers is one Gaussian on the layers, scaled and joined."""
    source, target = (
        torch.cat([layer / sigma for layer, sigma in zip(layers, sigmas, strict=True)], 1)
        for layers in (source_layers, target_layers)
    )
    return fastmmd.mmd2(source, target, sigmas=1)


def main() -> None:
    torch.manual_seed(0)
    labels, centres = torch.arange(200) % 2, torch.tensor([[-2.0, 0.0], [2.0, 0.0]])
    source, predicted = centres[labels] + torch.randn(200, 2), 0.05 + 0.9 * one_hot(labels)
    print("target     MMD²   LMMD   JMMD")
    for name, means in (("aligned", centres), ("swapped", -centres)):  # The marginals are equal both times.
        target = means[labels] + torch.randn(200, 2)
        losses = [
            fastmmd.mmd2(source, target, sigmas=2),
            lmmd(source, labels, target, predicted, 2),
            jmmd([source, predicted], [target, predicted], [2, 0.5]),
        ]
        print(f"{name:8}", *(f"{loss:6.3f}" for loss in losses))


if __name__ == "__main__":
    main()
