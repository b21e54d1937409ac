"""The instructions that touch neither memory nor other threads. Registers are uint64 arrays of bits."""

import functools

import numpy as np

BITS = np.uint64
_KINDS = {"b": "u", "u": "u", "s": "i", "f": "f"}
DTYPES = {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}") for letter, kind in _KINDS.items() for size in (2, 4, 8)
}
DTYPES |= {"b8": np.dtype("u1"), "u8": np.dtype("u1"), "s8": np.dtype("i1"), "pred": np.dtype("u1")}
LEAST_NORMAL = 2.0**-126

_FLOAT = {
    **{
        "add": np.add,
        "sub": np.subtract,
        "mul": np.multiply,
        "div": np.divide,
        "neg": np.negative,
        "abs": np.abs,
    },
    **{"sqrt": np.sqrt, "rcp": np.reciprocal, "ex2": np.exp2, "lg2": np.log2, "min": np.fmin, "max": np.fmax},
    "fma": lambda a, b, c: a * b + c,
    "rsqrt": lambda a: a**-0.5,
    "copysign": lambda sign, size: np.copysign(size, sign),
}
_INTEGER = {
    **{"add": np.add, "sub": np.subtract, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{
        "not": np.invert,
        "neg": np.negative,
        "abs": np.abs,
        "min": np.minimum,
        "max": np.maximum,
        "rem": np.fmod,
    },
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "popc": lambda a: np.unpackbits(a.view(np.uint8)).reshape(len(a), -1).sum(1),
}
_COMPARISONS = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal},
}
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def typed(bits, kind):
    dtype = DTYPES[kind]
    return bits.astype(f"u{dtype.itemsize}").view(dtype)


def to_bits(values):
    if values.dtype.kind == "f":
        return np.ascontiguousarray(values).view(f"u{values.itemsize}").astype(BITS)
    return values.astype(np.int64).view(BITS) if values.dtype.kind == "i" else values.astype(BITS)


def compute(name, modifiers, sources):
    """The result of an instruction, from the bits of its sources."""
    kind = modifiers[-1]
    if name == "selp":
        return np.where(sources[2] & BITS(1), sources[0], sources[1])
    values = [typed(source, kind) for source in sources]
    if "ftz" in modifiers and kind == "f32":
        values = [_flushed(value) for value in values]
    if name == "cvt":
        return _convert(modifiers, values)
    if name == "setp":
        return _compare(modifiers[0], *values)
    if kind[0] == "f":
        return _float(name, modifiers, values)
    if name in ("mul", "mad"):
        return _multiply(modifiers, values, sources)
    if name in _INTEGER:
        result = _INTEGER[name](*values)
        return result & 1 if kind == "pred" else np.maximum(result, 0) if "relu" in modifiers else result
    return _rearrange_bits(name, modifiers, values, sources)


def _flushed(values):
    return np.where(np.abs(values) < LEAST_NORMAL, values * 0, values)


def _convert(modifiers, values):
    if modifiers[-2] == "f16x2":
        return to_bits(values[0].astype(np.float16)) << BITS(16) | to_bits(values[1].astype(np.float16))
    rounded = _ROUNDINGS[modifiers[0]](values[0]) if modifiers[0] in _ROUNDINGS else values[0]
    return (np.clip(rounded, 0, 1) if "sat" in modifiers else rounded).astype(DTYPES[modifiers[-2]])


def _compare(relation, a, b):
    unordered = (a != a) | (b != b)
    if relation in ("nan", "num"):
        return unordered ^ (relation == "num")
    holds = _COMPARISONS[relation[:2]](a, b)
    return holds | unordered if len(relation) == 3 else holds & ~unordered


def _float(name, modifiers, values):
    assert not {"rz", "rm", "rp"} & set(modifiers)
    dtype = values[0].dtype
    wide = [
        value.astype(np.longdouble if (name, dtype) == ("fma", np.float64) else np.float64)
        for value in values
    ]
    if name in ("min", "max"):
        exact = functools.reduce(getattr(np, f"{name}imum") if "NaN" in modifiers else _FLOAT[name], wide)
    else:
        exact = _FLOAT[name](*wide)
    if dtype != np.float32:
        return exact.astype(dtype)
    result = _approximated(exact) if {"approx", "full"} & set(modifiers) else exact.astype(dtype)
    return _flushed(result) if "ftz" in modifiers else result


def _approximated(exact):
    """Rounded toward zero and off by a repeatable unit in the last place, unless float32 holds it exactly."""
    rounded = exact.astype(np.float32)
    bits = rounded.view(np.int32)
    noise = ((bits.astype(np.int64) * 2654435761 >> 13) % 3 - 1).astype(np.int32) - (
        np.abs(rounded) > np.abs(exact)
    )
    inexact = np.isfinite(rounded) & (np.abs(rounded) > 1e-37) & (rounded != exact)
    return np.where(inexact, bits + noise, bits).view(np.float32)


def _multiply(modifiers, values, sources):
    a, b = values[:2]
    if "wide" in modifiers:
        wide = f"{a.dtype.kind}{2 * a.itemsize}"
        product = a.astype(wide) * b.astype(wide)
    elif "hi" in modifiers:
        product = (a.astype(object) * b.astype(object) >> 8 * a.itemsize).astype(a.dtype)
    else:
        product = a * b
    return (
        product + sources[2].astype(f"u{product.itemsize}").view(product.dtype)
        if len(sources) > 2
        else product
    )


def _rearrange_bits(name, modifiers, values, sources):
    signed, low = modifiers[-1][0] == "s", BITS(0xFFFFFFFF)
    if name in ("shl", "shr"):
        wide = values[0].astype(np.int64 if signed else BITS)
        count = np.minimum(sources[1] & low, 64).astype(wide.dtype)
        return (wide << count if name == "shl" else wide >> count).astype(values[0].dtype)
    if name == "bfe":
        start, count = ((source & low).astype(np.int64) for source in sources[1:])
        field = values[0].astype(np.int64) >> start & (1 << count) - 1
        return field - (field >> count - 1 << count) if signed else field
    if name == "bfi":
        mask = (BITS(1) << sources[3]) - BITS(1) << sources[2]
        return sources[1] & ~mask | sources[0] << sources[2] & mask
    both = (sources[1] & low) << BITS(32) | sources[0] & low
    if name == "shf":
        count = sources[2] & BITS(31) if "wrap" in modifiers else np.minimum(sources[2], 32)
        return (both << count >> BITS(32) if "l" in modifiers else both >> count) & low
    assert name == "prmt", f"the runner does not know {name}"
    result = np.zeros_like(both)
    for place in range(4):
        choice = sources[2] >> BITS(4 * place) & BITS(15)
        byte = both >> BITS(8) * (choice & BITS(7)) & BITS(255)
        result |= np.where(choice > 7, (byte >> BITS(7)) * BITS(255), byte) << BITS(8 * place)
    return result
