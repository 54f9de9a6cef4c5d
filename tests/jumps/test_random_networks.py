"""Properties that every reaction network must have, whichever kernel serves it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ergode as eg

TIMES = [0.05, 0.2, 0.21, 1.0]


def network(seed, species, count):
    """Reactions that never add to the number of molecules, and each one's change as a row."""
    generator, pairs, changes = np.random.default_rng(seed), [], []
    for _ in range(count):
        used = generator.integers(species, size=generator.integers(1, 4))
        made = generator.integers(species, size=len(used) - (generator.random() < 0.1))
        sides = (" + ".join(f"X{each}" for each in side) for side in (used, made))
        pairs.append((" -> ".join(sides), generator.random() * 5.0 ** (1 - len(used))))
        changes.append(np.bincount(made, minlength=species) - np.bincount(used, minlength=species))
    start = generator.integers(12, size=species)
    return eg.reactions(pairs, {f"X{i}": n for i, n in enumerate(start)}), start, np.array(changes)


@settings(max_examples=4, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 1000), st.integers(1, 30), st.integers(1, 60))
@example(1, 16, 38)
def test_every_state_is_the_start_plus_the_listed_jumps(seed, species, count):
    model, start, changes = network(seed, species, count)
    states = model.simulate(TIMES, 21, rng=seed).to_dataarray().values
    events = model.simulate(TIMES[-1], 21, rng=seed, keep="events")
    assert (states >= 0).all()
    for path in range(21):
        for column, time in enumerate(TIMES):
            made = events.jump.values[(events.path.values == path) & (events.time.values <= time)]
            np.testing.assert_array_equal(states[:, path, column], start + changes[made].sum(axis=0))
    np.testing.assert_array_equal(model.simulate(TIMES, rng=seed).to_dataarray()[:, 0], states[:, 0])


def test_calls_from_several_threads_at_once_agree():
    model, law = network(2, 5, 9)[0], eg.Truncated(eg.Gamma(2.5), low=1)

    def work(_):
        return np.append(model.simulate(TIMES, 100, rng=1).to_dataarray(), law.sample(1000, rng=1))

    with ThreadPoolExecutor(6) as pool:
        first, *others = pool.map(work, range(6))
    assert all(np.array_equal(first, other) for other in others)
