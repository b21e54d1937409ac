"""The reference is slow, and every build and backend meets the same problems, so its results are kept."""

from bench.regimes import value_and_gradients

_kept = {}


def exact(function, *sets, **options):
    """`value_and_gradients` in float64, of a function whose `options` are known by their text."""
    key = function, repr(options), *((rows.shape, hash(rows.numpy().tobytes())) for rows in sets)
    if key not in _kept:
        _kept[key] = value_and_gradients(
            lambda *given: function(*given, **options), *(z.double() for z in sets)
        )
    return _kept[key]
