# The manual as a site. After `pip install -e ".[docs]"`, `mkdocs serve` shows it and `mkdocs build` writes site/.
site_name: loopgrad
site_description: Backpropagation through time for plain NumPy, compiled and shown
strict: true
use_directory_urls: false # so that the pages also open from disk
exclude_docs: /site/*.py
hooks: [docs/site/hooks.py]
extra_css: [site/extra.css]
watch: [README.md, CHANGELOG.md, src]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /source/

nav:
  - Home: index.md
  - Tutorials:
      - A tour: tour.md
      - A circuit: tutorial-circuit.md
      - Softmax: tutorial-softmax.md
      - Through time: tutorial-bptt.md
      - The vanishing gradient: tutorial-vanishing.md
      - Korean endings: tutorial-korean.md
      - 한국어:
          - 계산 그래프: ko/tutorial-circuit.md
          - 소프트맥스: ko/tutorial-softmax.md
          - 시간에 따른 역전파: ko/tutorial-bptt.md
          - 기울기 소실: ko/tutorial-vanishing.md
  - The library:
      - Derivatives: derivatives.md
      - scan and jit: scan.md
      - Python loops: loops.md
      - Loops that stop, and branches: control-flow.md
      - Layers, optimizers and files: layers.md
      - A gallery of models: cells.md
      - Speeding up PyTorch code: pytorch.md
      - Speeding up JAX programs: jax.md
      - With PyTorch or JAX: pytorch-jax.md
      - Showing the work: explain.md
      - Teaching a class: teaching.md
      - Gradient flow and NaNs: gradient-flow.md
      - Export: export.md
      - Several machines: mpi.md
  - The command:
      - Training: training.md
      - Text: text.md
      - Series: series.md
      - Other tasks: tasks.md
      - Data files: data-files.md
  - Reference:
      - Overview: reference/index.md
      - Transformations: reference/transformations.md
      - Functions: reference/functions.md
      - Files and threads: reference/utilities.md
      - Showing the work: reference/show.md
      - loopgrad.nn: reference/nn.md
      - loopgrad.optim: reference/optim.md
      - loopgrad.random: reference/random.md
      - loopgrad.parallel: reference/parallel.md
      - loopgrad.export: reference/export.md
      - loopgrad.torch: reference/torch.md
      - loopgrad.jax: reference/jax.md
      - loopgrad.sklearn: reference/sklearn.md
      - loopgrad.tasks: reference/tasks.md
      - loopgrad.readers: reference/readers.md
  - Measurements:
      - Performance: performance.md
      - Accuracy: accuracy.md
  - Development:
      - Contributing: contributing.md
      - Architecture: architecture.md
      - Changelog: changelog.md

theme:
  name: material
  font: false # The pages load nothing from other sites.
  features: [navigation.tabs, navigation.footer, toc.follow, content.code.copy]

markdown_extensions:
  - admonition
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # Headings get the anchors that GitHub gives them, so that one link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            filters: ["!^_", "^__call__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_bases: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true
