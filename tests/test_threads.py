"""Different questions, asked of the same fresh models from several threads at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ergode as eg

TIMES = [0.5, 1.0]
SEEN = {"y": np.random.default_rng(0).normal(size=30)}


def questions():
    well = eg.Process({"x": -1.0}, {"sigma": 0.83}, drift={"x": lambda x: x - x**3}, noise={"x": "sigma"})
    queue = eg.models.mmc_queue(arrival=1, service=0.4, servers=3)
    chain = eg.MarkovChain([[0.9, 0.1], [0.4, 0.6]], start=0)
    space = eg.models.stochastic_volatility()
    return [
        lambda: well.simulate(TIMES, 3000, rng=1)["x"],
        lambda: well.simulate(TIMES, 3000, rng=2, keep="summary")["x_sd"],
        lambda: well.with_params(sigma=0.5).simulate(TIMES, 500, rng=1, until="x > 0")["x"],
        lambda: well.evolve(TIMES),
        lambda: well.first_passage("x >= 1")["mean"],
        lambda: well.expect("x^2", 1, atol=0.01, rng=1).value,
        lambda: queue.simulate(50, 200, rng=1, keep="events")["time"],
        lambda: queue.stationary(),
        lambda: chain.simulate(range(20), 500, rng=1)["state"],
        lambda: space.filter(SEEN, particles=20_000, rng=1)["x_mean"],
        lambda: space.filter(SEEN, particles=20_000, rng=2)["x_mean"],
        lambda: eg.integrate("exp(-x*y)", {"x": (0, 1), "y": (0, 2)}, rng=1).value,
        lambda: eg.sample("-m^2/2", {"m": 0.0}, rng=1)["posterior"]["m"],
    ]


def test_threads_that_ask_at_once_get_the_answers_of_one_thread():
    asked = questions()
    start = threading.Barrier(len(asked))

    def ask(question):
        start.wait()
        return question()

    with ThreadPoolExecutor(len(asked)) as pool:
        together = list(pool.map(ask, asked))
    for answer, question in zip(together, questions(), strict=True):
        np.testing.assert_allclose(answer, question(), rtol=1e-9, atol=1e-14)
