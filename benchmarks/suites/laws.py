"""Master and Fokker-Planck equations.

Each error is the L1 distance from the closed form; the rival's grid is just fine enough for the job.
The Fokker-Planck rows evolve an Ornstein-Uhlenbeck process from N(2, 1/16) to t = 1. py-pde takes explicit
steps at the limit of stability with its compiled stepper reused, so its seconds of compiling are not counted,
while Ergode's time is the whole call: building, solving again for the error estimate, and labelling. The
passage is of a Brownian motion with unit drift out of (-1, 1), against PyDDM's Crank-Nicolson solver.
"""

import numpy as np
from scipy import stats

import ergode as eg
from benchmarks.harness import Row, agree, best_time

LOW, HIGH = -3.0, 4.5
START = stats.norm(2, 0.25)
END = stats.norm(2 / np.e, np.sqrt(np.exp(-2) / 16 + (1 - np.exp(-2)) / 2))


def errors(ours, theirs, limit):
    if max(ours, theirs) > limit:
        raise AssertionError(f"L1 errors {ours:.2g} and {theirs:.2g}, above {limit}")
    return f"L1 {ours:.1e} against {theirs:.1e}"


def distance(density, centres):
    """From the exact density at the centres of even cells."""
    exact = np.prod(np.meshgrid(*map(END.pdf, centres), indexing="ij"), axis=0)
    return np.abs(density - exact).sum() * np.prod([each[1] - each[0] for each in centres])


def py_pde(dimensions, cells):
    import pde

    grid = pde.CartesianGrid([[LOW, HIGH]] * dimensions, cells)
    start = pde.ScalarField(grid, START.pdf(grid.cell_coords).prod(axis=-1))
    formula = "laplace(p) / 2" + "".join(f" + d_d{name}({name} * p)" for name in "xy"[:dimensions])
    step = 1 / np.ceil(dimensions * (cells / (HIGH - LOW)) ** 2 / 0.9)
    solver = pde.solvers.EulerSolver(pde.PDE({"p": formula}, bc={"value": 0}), adaptive=False)
    stepper = solver.make_stepper(start, step)

    def solve():
        field = start.copy()
        stepper(field, 0.0, 1.0)
        return field.data

    seconds, density = best_time(solve, budget=1.0)
    return seconds, distance(density, grid.axes_coords)


def ornstein_uhlenbeck(names):
    return eg.Process(
        state={name: eg.Normal(2, 0.25) for name in names},
        drift={name: f"-{name}" for name in names},
        noise=dict.fromkeys(names, 1),
    )


def fokker_planck(names, cells, rival_cells, limit, target):
    model, grid = ornstein_uhlenbeck(names), dict.fromkeys(names, (LOW, HIGH, cells))
    theirs, their_error = py_pde(len(names), rival_cells)
    for label, given in (("on py-pde's domain", grid), ("finding its own domain", None)):
        ours, law = best_time(
            lambda given=given: model.evolve(1, given, tolerance=1e-3), repeats=30, budget=1
        )
        check = errors(distance(law.values[0], [law[name].values for name in names]), their_error, limit)
        yield Row(f"Fokker-Planck, {len(names)}-d, {label}", ours, "py-pde", theirs, target, check=check)


def job_one_dimension():
    yield from fokker_planck("x", 256, 530, 1e-4, 2)


def job_two_dimensions():
    yield from fokker_planck("xy", 150, 200, 7.5e-4, 3)


def job_passage():
    import paranoid
    import pyddm

    pyddm.set_log_level(40)
    paranoid.settings.Settings.set(enabled=False)
    step = 0.005
    rival = pyddm.gddm(drift=1, noise=1, bound=1, mixture_coef=0, dx=step, dt=step, T_dur=5)
    times, images = rival.t_domain(), 1 + 4 * np.arange(-20, 21)[:, None]
    later = np.maximum(times, 1e-9)
    upper = (
        np.exp(1 - later / 2)
        * (images * np.exp(-(images**2) / (2 * later))).sum(0)
        / np.sqrt(2 * np.pi * later**3)
    )
    exact = np.column_stack([upper * np.exp(-2), upper])
    model = eg.Process(state={"x": 0.0}, drift={"x": 1}, noise={"x": 1})
    ours, passage = best_time(lambda: model.first_passage("abs(x) >= 1", times), repeats=30, budget=1)
    theirs, solution = best_time(rival.solve_numerical_cn, budget=1.5)
    found = passage["exit_density"].values, np.column_stack([solution.pdf("error"), solution.pdf("correct")])
    check = errors(*(np.abs(each - exact).sum() * step for each in found), 2.6e-4)
    yield Row("Passage-time density, two exits", ours, "PyDDM", theirs, 10, check=check)


def job_double_well():
    well = eg.Process(
        state={"x": -1.0},
        params={"sigma": 0.7},
        drift={"x": lambda x: x - x**3},
        noise={"x": "sigma"},
        jumps=[eg.Jump(rate=0.5, change={"x": eg.Normal(0, 0.3)})],
    )
    times = np.linspace(0, 10, 101)
    questions = {
        "evolve": lambda: well.evolve(times),
        "stationary": well.stationary,
        "first_passage": lambda: well.first_passage("x >= 1", times),
    }
    for name, question in questions.items():
        seconds, answer = best_time(question, budget=1)
        yield Row(
            f"Double well with jumps: {name}", seconds, limit=1.0, check=f"error {answer.attrs['error']:.0e}"
        )


def job_million_states():
    """Two independent walks that start spread over a million sites."""
    jumps = [eg.Jump(1, {name: change}) for name in "ab" for change in (1, -1)]
    walks = eg.Process(state={name: eg.Poisson(7000) for name in "ab"}, jumps=jumps)
    seconds, law = best_time(lambda: walks.evolve(50), repeats=1)
    check = agree("variance", float(law.ergode.var("a")[0]), 7100, 0.01)
    yield Row(f"Master equation, {np.count_nonzero(law):,} states, 200 jumps a path", seconds, check=check)
