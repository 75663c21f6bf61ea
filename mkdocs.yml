site_name: minigrad
use_directory_urls: false
exclude_docs: "*.py"
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/docs] # `make docs` puts optim/ and models/ inside the package there
          options:
            docstring_style: null
            filters: ["!^_"]
            heading_level: 2
            show_root_toc_entry: false
            show_source: false
            show_bases: true
            merge_init_into_class: true
            separate_signature: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - The course:
      - course/01_reverse_mode.md
      - course/02_training_loop.md
      - course/03_backward_rule.md
      - course/04_rbm.md
      - course/05_coin_flip.md
      - course/06_denoiser_to_sampler.md
      - course/07_ladder_and_tagger.md
      - course/08_jit_and_vmap.md
      - course/09_filling_a_gap.md
      - course/10_hypergradient.md
  - The engine:
      - engine.md
      - operations.md
      - transforms.md
      - jit.md
      - layers.md
      - training.md
      - data.md
  - Models:
      - models/boltzmann.md
      - models/stochastic.md
      - models/gsn.md
      - models/ladder.md
      - models/tagger.md
      - models/sequences.md
  - Optimisation:
      - curvature.md
      - hypergradients.md
      - search.md
      - parallel.md
  - How to:
      - extending.md
      - gpu.md
      - from-pytorch.md
  - Reference:
      - results.md
      - defaults.md
      - performance.md
      - paper-map.md
      - file-format.md
      - limits.md
      - API:
          - minigrad: api/minigrad.md
          - NumPy and SciPy functions: api/operations.md
          - nn: api/nn.md
          - optim: api/optim.md
          - models: api/models.md
          - stochastic: api/stochastic.md
          - data: api/data.md
