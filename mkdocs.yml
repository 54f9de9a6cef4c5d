site_name: Ergode
site_description: "Markov processes and Monte Carlo: describe a process once, then ask it anything."
use_directory_urls: false  # So that site/index.html works without a server.
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

theme:
  name: material
  font: false
  palette: {primary: blue grey, accent: deep orange}
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.details
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_options: {warnings: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - Gallery: gallery.md
      - Coming from another library: coming-from.md
  - Models:
      - Continuous time: simulation.md
      - Jumps and reactions: jumps.md
      - Discrete time: discrete-time.md
      - Finite chains: chains.md
      - Formulas: formulas.md
      - Distributions: distributions.md
      - Catalogue: catalogue.md
  - Questions:
      - Laws and passage times: laws.md
      - Expectations: expectations.md
      - Fitting: fitting.md
      - Hidden states: filtering.md
      - Statistics of paths: statistics.md
      - MCMC and annealing: mcmc.md
      - Integrals: integrals.md
      - Self-avoiding walks: self-avoiding-walks.md
  - Tools:
      - Figures and notebooks: figures.md
      - Command line: command-line.md
      - Tables and saved results: files.md
      - Model files: model-files.md
      - SBML: sbml.md
      - GPUs and clusters: scaling.md
  - Reference:
      - API: reference.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
