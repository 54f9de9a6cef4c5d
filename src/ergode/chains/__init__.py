"""Solvers for finite Markov chains, as functions on arrays.

Every solver takes `rates`: a square float64 NumPy array or SciPy CSR matrix whose entry (i, j) is the rate,
or the probability, of going from i to j. The diagonal is ignored, so a generator and a stochastic matrix
are both valid, and no solver computes 1 - p. (Only discrete steps, the period and the gap read it.)
A sparse matrix must store no zeros off the diagonal.

| Question | Function |
|---|---|
| Classes and periods | `structure.find_classes`, `structure.period` |
| Stationary laws | `stationary.stationary_law`, `stationary.class_laws`, `linear.long_run_law` |
| Passage from one start law | `passage.first_passage`, `passage.passage_curves` |
| Passage from every state | `passage.arrival_probability`, `passage.mean_times` |
| The law over time | `evolution.evolve_continuous`, `evolution.evolve_discrete` |
| How fast it forgets | `gap.spectral_gap`, `mixing.mixing_time` |
| Linear systems of a chain that leaks | `linear.LeakySystem` |
"""
