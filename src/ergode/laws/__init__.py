"""The differential Chapman-Kolmogorov equation of a process, solved on a finite set of states.

A state is a *site*, one value for each count, together with a *cell* of a grid over the continuous variables.
Probability that leaves the states goes to *sinks*, so that what is lost, and where, is always known.

| Step | Modules |
|---|---|
| Read the process | `model`, `timeline`, `refusals`, `triggers`, `frames`, `lattices` |
| Follow its moves | `landing`, `outcomes`, `convolutions`, `pieces`, `borders`, `starts` |
| Choose the sites | `sites`, `exploration`, `spreading` |
| Choose the cells | `axes`, `meshes`, `landmarks`, `targets`, `atoms`, `spans`, `domain` |
| Build the generator | `space`, `flow`, `repeats`, `generator`, `windows` |
| Apply and invert it | `operator`, `factoring`, `runs` |
| Solve on those states | `exponential`, `stepping`, `marching`, `balance`, `arrival` |
| Follow a passage through time | `horizons`, `marched_arrival`, `tails`, `clocks`, `long_waits` |
| Find the wells | `mean_drift`, `rest_points`, `basins`, `joint_wells` |
| Short cuts for special forms | `sums`, `travel`, `periods` |
| Refine and answer | `law`, `refinement`, `request`, `evolution`, `stationary`, `passage*` |
| Discrete time | `discrete`, `discrete_steps`, `discrete_passage` |
"""
