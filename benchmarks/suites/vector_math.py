"""Vector math.

One function over 65,536 numbers that stay in cache, on one core, as a kernel and as a ufunc with `out=`,
the cost of the call included. This is the rival's best case: inside a model, Ergode's functions read and
write no arrays. Where the processor has AVX-512, NumPy's exp, log, power and tanh are vector code too.
"""

import functools

import numpy as np

from benchmarks.harness import Row, best_time
from ergode.engine import operations
from ergode.engine.expression import INT, apply
from ergode.engine.kernel import Kernel
from ergode.engine.lanes import Buffer, across, argument

COUNT = 2**16
ROUNDS = 200


def nanoseconds_each(call):
    seconds, _ = best_time(lambda: [call() for _ in range(ROUNDS)])
    return seconds / (ROUNDS * COUNT) * 1e9


def compare(name):
    ufunc = operations.numpy_function(name)
    inputs = dict(zip("xy", np.random.default_rng(1).uniform(0.05, 5, (ufunc.nin, COUNT)), strict=False))

    def describe():
        with across(0, argument("count", INT)) as index:
            Buffer("out")[index] = apply(name, *(Buffer(each)[index] for each in inputs))

    ours, theirs = np.empty((2, COUNT))
    launch = functools.partial(Kernel(describe).launch, {"count": COUNT, "out": ours, **inputs}, COUNT)
    our_time = nanoseconds_each(launch)
    their_time = nanoseconds_each(functools.partial(ufunc, *inputs.values(), out=theirs))
    np.testing.assert_allclose(ours, theirs, rtol=1e-14, atol=1e-15)
    rival = "scipy.special" if name in operations.SPECIAL else "NumPy"
    check = f"at most {np.abs(ours - theirs).max():.0e} apart"
    return Row(f"`{name}`, each value", our_time, rival, their_time, unit="ns", check=check)


def job_functions():
    yield from map(compare, ["exp", "log", "sin", "power", "tanh", "remainder", "erfc", "gammaln"])
