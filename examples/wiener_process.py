"""A Wiener process from x0 at t0 is normal with variance t - t0: by paths and by its equation."""

import matplotlib.pyplot as plt
import numpy as np

import ergode as eg

x0, t0, t = 1.0, 2.0, 5.0
wiener = eg.Process(state={"x": x0}, noise={"x": 1})
law = wiener.evolve(t, since=t0).sel(time=t)
ends = wiener.simulate(t - t0, paths=50_000, rng=1)["x"].values[:, 0]
print(f"variance: {float(law.ergode.var()):.4f} by the equation, {ends.var():.4f} by paths, exactly {t - t0}")

frequencies = np.linspace(0, 2.5, 26)
characteristic = np.array([complex(law.ergode.expect(lambda x: np.exp(1j * s * x))) for s in frequencies])  # noqa: B023
exact = np.exp(1j * frequencies * x0 - frequencies**2 * (t - t0) / 2)
print(f"greatest error of the characteristic function: {np.abs(characteristic - exact).max():.1e}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
left.hist(ends, bins=60, density=True, alpha=0.4, label="paths")
left.plot(law["x"], law, label="equation")
left.plot(law["x"], np.exp(eg.Normal(x0, (t - t0) ** 0.5).logpdf(law["x"].values)), "k:", label="exact")
left.set(xlabel="x", ylabel="density", xlim=(-6, 8))
for part, name in ((np.real, "real part"), (np.imag, "imaginary part")):
    right.plot(frequencies, part(characteristic), "o", label=name)
    right.plot(frequencies, part(exact), "k", linewidth=1)
right.set(xlabel="s", ylabel="mean of exp(i s x)")
left.legend()
right.legend()
figure.savefig("wiener_process.png", dpi=120)
