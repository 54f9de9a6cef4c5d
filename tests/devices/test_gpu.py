"""Each kind of kernel on a GPU, beside the same kernel on lanes. See conftest.py for the two GPUs."""

import _thread
import json
import math
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xarray as xr

import ergode as eg
from ergode import cli
from ergode.engine.cuda import assembly, driver
from ergode.engine.cuda.translation import translate
from ergode.engine.expression import INT, apply
from ergode.engine.kernel import Fault, Kernel
from ergode.engine.lanes import Buffer, Scratch, Variable, across, argument, fail, repeat, span
from ergode.engine.runner import Runner
from ergode.paths import ensemble
from ergode.paths.methods import METHODS

to_ptx = assembly.ptx  # Before the simulation replaces it.

TIMES = np.linspace(0, 2, 7)
WELL = eg.Process({"x": -1.0}, {"sigma": 0.7}, {"x": lambda x: x - x**3}, {"x": "sigma"})
BUSY = eg.Process(
    {"x": eg.Uniform(-0.3, 0.3), "y": 1.0, "n": 0},
    {"k": 1.0, "push": eg.Table([0, 1.1, 2], [0, 1, 0])},
    drift={"x": "push - k*x", "y": "1 - y"},
    noise={"x": "exp(-y)", "y": "0.3*sqrt(y)"},
    jumps=[eg.Jump("1 + x^2", {"x": "Gamma(2, 9)", "n": 1})],
    events=[eg.Event({"y": "Uniform(0.5, 1)"}, when="y > 1.3"), eg.Event({"k": 2}, at=0.6)],
    domain={"y": eg.NonNegative(), "x": eg.Reflecting(-0.5, None)},
)
SIR = eg.models.sir(beta=3.0, gamma=1.0, infected=20)
RING = eg.reactions({f"A{k} -> A{(k + 1) % 300}": 1.0 for k in range(300)}, {f"A{k}": 1 for k in range(300)})
LOOP = eg.reactions({f"A{k} -> A{(k + 1) % 32}": 1.0 for k in range(32)}, {f"A{k}": 1 for k in range(32)})
AUTOREGRESSION = eg.DiscreteProcess({"x": 0.0}, step={"x": "0.5*x + Normal(0, 1)"})
CASES = {
    **{
        name: (eg.models.geometric_brownian(), TIMES, {"method": name, "dt": 0.01})
        for name, method in METHODS.items()
        if method.order is not None
    },
    **{
        name: (eg.Process({"x": eg.Normal(0, 1)}, drift={"x": "-x^3"}), TIMES, {"method": name})
        for name in ("rk4", "rk45", "rosenbrock")
    },
    "steps that adapt": (WELL, TIMES, {"until": "x^2 > 2"}),
    "until": (WELL, TIMES, {"until": "x > 0"}),
    "jump diffusion": (BUSY, TIMES, {"dt": 0.03, "until": "x > 1.2"}),
    "exact": (eg.models.cir(), TIMES, {"method": "exact"}),
    "gillespie": (SIR, TIMES, {"method": "gillespie"}),
    "events": (eg.models.birth_death(), 1, {"keep": "events"}),
    "network": (RING, [0.1], {}),
    "table of changes": (LOOP, [0.5], {}),
    "decimal steps": (eg.Process({"x": 0.0}, jumps=[eg.Jump("5*(x < 0.8)", {"x": 0.1})]), TIMES, {}),
    "thinning": (eg.models.inhomogeneous_poisson("1 + t"), TIMES, {}),
    "tau-leap": (SIR, TIMES, {"method": "tau-leap"}),
    "iteration": (AUTOREGRESSION, range(11), {}),
    "iteration until": (AUTOREGRESSION, range(11), {"until": "x > 1"}),
    "sweep": (WELL, TIMES, {"dt": 0.05, "sweep": {"sigma": [0.1, 0.5, 1.0]}}),
}


def test_every_method_is_among_the_cases():
    assert set(METHODS) <= set(CASES)


@pytest.mark.parametrize("case", CASES)
def test_paths_are_those_of_the_lanes(case, gpu):
    model, times, options = CASES[case]
    on_gpu = model.simulate(times, 777, 3, device="cuda", **options)
    xr.testing.assert_allclose(on_gpu, model.simulate(times, 777, 3, **options), rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("case", ["until", "gillespie", "sweep", "iteration"])
def test_summaries_are_those_of_the_lanes_in_any_chunks(case, gpu, monkeypatch):
    model, times, options = CASES[case]
    summary, paths = (model.simulate(times, 3001, 3, keep=keep, **options) for keep in ("summary", "paths"))
    for values in (2**27, 10_000):
        monkeypatch.setattr(ensemble, "_VALUES_PER_GPU_CHUNK", values)
        found = model.simulate(times, 3001, 3, keep="summary", device="cuda", **options)
        xr.testing.assert_allclose(found, summary, rtol=1e-10, atol=1e-13)
    xr.testing.assert_allclose(model.simulate(times, 3001, 3, device="cuda", **options), paths, rtol=1e-12)


@pytest.mark.parametrize("options", [{"antithetic": True}, {"until": "x > 0", "controls": {"1 + 0*x": 1}}])
def test_expectations(options, gpu):
    on_gpu, here = (WELL.expect("x^2", 1, atol=3e-3, rng=2, device=on, **options) for on in ("cuda", "cpu"))
    assert (on_gpu.value, on_gpu.stderr) == pytest.approx((here.value, here.stderr), rel=1e-10)


@pytest.mark.parametrize(
    "options",
    [{"method": name} for name in ("auto", "vegas", "sobol", "stratified", "plain")] + [{"log": True}],
)
def test_integrals(options, gpu):
    def integral(device):
        formula = "-x^2 - y^2" if "log" in options else "exp(-x^2 - y^2)"
        bounds = {"x": (0, 3), "y": (-1, 2)}
        return eg.integrate(formula, bounds, evaluations=3_000_001, rng=2, device=device, **options)

    on_gpu, here = integral("cuda"), integral("cpu")
    exact = math.pi / 4 * math.erf(3) * (math.erf(2) + math.erf(1))
    assert abs(on_gpu.value - (math.log(exact) if "log" in options else exact)) < 5 * on_gpu.stderr
    # Independent points come from one stream for each lane, and a GPU has more lanes.
    same_points = options.get("method") not in ("stratified", "plain")
    assert on_gpu.value == pytest.approx(here.value, abs=1e-12 if same_points else 7 * here.stderr)
    assert on_gpu.evaluations == here.evaluations


def test_the_command_line_takes_a_device(gpu, capsys):
    assert cli.run(["integrate", "2*x", "--over", "x=0:1", "--device", "cuda", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["value"] == pytest.approx(1, abs=5e-3)


@pytest.mark.parametrize("keep", ["paths", "summary", "time_spent"])
@pytest.mark.parametrize(("continuous", "size", "last"), [(False, 3, 70), (False, 200, 5), (True, 5, 5)])
def test_chains(continuous, size, last, keep, gpu):
    weights = np.random.default_rng(size).random((size, size)) * np.tri(size, k=1) * np.tri(size, k=1).T
    matrix = weights / weights.sum(axis=1, keepdims=True)
    chain = eg.ContinuousChain(matrix - np.eye(size)) if continuous else eg.MarkovChain(matrix)
    for until in (None, 2):
        options = {"start": 0, "keep": keep, "until": until}
        on_gpu = chain.simulate(range(last), 1777, 3, device="cuda", **options)
        xr.testing.assert_allclose(on_gpu, chain.simulate(range(last), 1777, 3, **options), rtol=1e-12)


def test_a_summary_leaves_the_paths_on_the_gpu(simulated):
    WELL.simulate(TIMES, 200_000, 1, dt=0.5, keep="summary", device="cuda")
    assert 0 < simulated.downloaded < 200_000 * len(TIMES) * 8 / 10


def test_large_arrays_are_freed_and_small_ones_reused(simulated, monkeypatch):
    monkeypatch.setattr(driver, "_LARGEST_KEPT_BYTES", 2**16)
    WELL.simulate(TIMES, 5000, 1, dt=0.5, device="cuda")
    held, modules = len(simulated.memory), len(simulated.modules)
    WELL.with_params(sigma=0.2).simulate(TIMES, 6000, 1, dt=0.5, device="cuda")
    assert (len(simulated.memory), len(simulated.modules)) == (held, modules)
    monkeypatch.setattr(simulated, "capacity", 1000)
    with pytest.raises(ValueError, match="GPU has run out of memory"):
        WELL.simulate(TIMES, 5000, 1, dt=0.5, device="cuda")


def test_an_executor_and_a_store_take_a_gpu(gpu, tmp_path):
    pytest.importorskip("zarr")
    with ThreadPoolExecutor(3) as pool:
        stored = WELL.simulate(TIMES, 999, 1, dt=0.1, device="cuda", executor=pool, store=tmp_path / "a.zarr")
    xr.testing.assert_allclose(stored, WELL.simulate(TIMES, 999, 1, dt=0.1), rtol=1e-12)


def test_a_fault_is_explained_as_on_the_cpu(gpu):
    model = eg.Process({"x": 1.0}, drift={"x": "sqrt(1.5 - x) + 1"})
    messages = []
    for device in ("cpu", "cuda"):
        with pytest.raises(ValueError, match="drift") as caught:
            model.simulate(3, dt=0.01, method="euler", device=device)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def endless():
    with across(0, 1000) as lane:
        table, level = Scratch(3), Variable(1.0)
        with span(0, 3) as place:
            table[place] = lane + place / 4
        with repeat(lambda: level.value > 0):
            fail(lane == argument("bad", INT), "bad lane", 7, table)


def test_a_fault_reports_its_values_and_stops_the_other_threads(gpu):
    with pytest.raises(Fault) as caught:
        Kernel(endless).on("cuda").launch({"bad": 383}, 384)
    assert (caught.value.reason, caught.value.values.tolist()) == ("bad lane", [7, 383, 383.25, 383.5])


@pytest.mark.parametrize("in_pool", [False, True])
def test_ctrl_c_stops_the_gpu_and_leaves_it_usable(gpu, in_pool):
    kernel = Kernel(endless).on("cuda")

    def launch(bad, _stop=None):
        kernel.launch({"bad": bad - 1}, 1)

    with pytest.raises(Fault):
        launch(128)
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        list(Runner().map(launch, 1, 1)) if in_pool else launch(0)
    with pytest.raises(Fault):
        launch(128)


@pytest.mark.parametrize("name", "exp log1p sin tan arctan tanh cbrt erfc gammaln gamma arcsinh rint".split())
def test_functions_agree_with_the_lanes(name, gpu):
    def describe():
        with across(0, argument("count", INT)) as place:
            Buffer("values")[place] = apply(name, Buffer("values")[place])

    kernel = Kernel(describe)
    points = np.append(np.linspace(-9.1, 9.1, 500), [0, 1e-300, 1e22, np.inf, -np.inf, np.nan])
    found = {device: points.copy() for device in ("cpu", "cuda")}
    for device, values in found.items():
        kernel.on(device).launch({"values": values, "count": len(points)}, len(points))
    np.testing.assert_allclose(found["cuda"], found["cpu"], rtol=1e-13, atol=1e-14)


@pytest.mark.skipif(not shutil.which("ptxas"), reason="NVIDIA's assembler is not installed")
def test_kernels_assemble_for_an_h100(simulated, tmp_path):
    earlier = len(simulated.modules)
    eg.Process({"x": 1.0}, {}, {"x": "-x^5"}, {"x": 1}).simulate(1, dt=0.1, until="x < 0", device="cuda")
    eg.reactions({"3X -> 0": 1, "0 -> 2X": 1}, {"X": 1}).simulate(1, device="cuda")
    eg.integrate("log(x)^3", {"x": (1, 2)}, device="cuda")
    assert len(simulated.modules) >= earlier + 3
    for text in simulated.modules[earlier:]:
        (tmp_path / "run.ptx").write_text(to_ptx(text))
        subprocess.run(["ptxas", "-arch=sm_90", "run.ptx"], cwd=tmp_path, check=True)


def test_the_c_library_is_linked_in():
    pytest.importorskip("cuda.pathfinder", reason="it needs the extra 'cuda'")

    def describe():
        x = Buffer("values")[0]
        names = "sin cos tan gammaln gamma arcsinh arccosh arctanh".split()
        Buffer("values")[0] = sum(apply(name, x) for name in names) + apply("fmod", x, x + 1)

    assert ".extern" not in to_ptx(translate(Kernel(describe).program).text)


@pytest.mark.filterwarnings("ignore::ergode.errors.SpeedWarning")
def test_an_untraceable_formula_is_refused(simulated):
    def pull(x):
        return -float(str(x))

    with pytest.raises(ValueError, match="formulas that Ergode can trace"):
        eg.Process({"x": 1.0}, drift={"x": pull}).simulate(1, device="cuda")
    with pytest.raises(ValueError, match="formulas that Ergode can trace"):
        eg.integrate(pull, {"x": (0, 1)}, device="cuda")


def test_a_model_beyond_a_thread_s_memory_is_refused():
    with pytest.raises(ValueError, match="too large for device='cuda'"):
        translate(Kernel(lambda: Scratch(10**5)).program)


def test_calls_without_a_gpu_kernel_refuse_one(simulated):
    with pytest.raises(ValueError, match="does not run on a GPU"):
        eg.self_avoiding_walk(10, device="cuda")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(driver, "_opened", driver._opened.__wrapped__)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(ValueError, match=r"pip install 'ergode\[cuda\]'"):
        WELL.simulate(math.pi, device="cuda")


def test_a_missing_gpu_is_named():
    pytest.importorskip("cuda.bindings", reason="it needs the extra 'cuda'")
    code = (
        "import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''\n"
        "from ergode.engine.runner import Runner; Runner(device='cuda', gpu_ready=True)"
    )
    failure = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "ValueError: device='cuda' needs an NVIDIA GPU" in failure
