"""Checks incoming batches of digits against a reference set."""

import numpy as np
from sklearn.datasets import load_digits

import fastmmd


def main() -> None:
    digits, random = load_digits(), np.random.default_rng(0)
    order = random.permutation(len(digits.data))
    images, labels = digits.data[order], digits.target[order]
    reference, incoming = images[:1000], images[1000:]
    batches = {
        "unchanged": incoming[:300],
        "noisy sensor": incoming[:300] + random.normal(0, 2, (300, 64)),
        "no eights or nines": incoming[labels[1000:] < 8][:300],
    }
    for name, batch in batches.items():
        pvalue = fastmmd.mmd_test(reference, batch, seed=0).pvalue
        print(f"{name}: {'drift' if pvalue <= 0.01 else 'no drift'}, p = {pvalue:.3f}")


if __name__ == "__main__":
    main()
