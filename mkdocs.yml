site_name: optaxext
site_description: Train JAX models in little more memory than their weights
site_dir: build/site
strict: true
use_directory_urls: false  # so that the pages also open without a server
exclude_docs: /_site/
not_in_nav: /files/
hooks: [docs/_site/hooks.py]
watch: [README.md, notebooks, optaxext]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # nothing is fetched from the network
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Light mode}
extra:
  generator: false
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true}

plugins:
  - search:
      separator: '[\s\-,:()\[\]"=]+|\.(?!\d)'  # so that restore finds Checkpointer.restore
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_"]
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Start here:
      - getting-started.md
      - finetune.md
      - recipes.md
  - Your model:
      - models.md
      - trainers.md
  - Memory and speed:
      - train-step.md
      - attention.md
  - Optimizers:
      - optimizers.md
      - adafactor.md
      - groups.md
      - accumulation.md
      - stability.md
  - Running:
      - reports.md
      - checkpoints.md
      - configs.md
      - devices.md
      - moving.md
      - performance.md
  - Notebooks:
      - notebooks/01_getting_started.md
      - notebooks/02_schedules_and_groups.md
      - notebooks/03_gradient_direction.md
      - notebooks/04_scaling_up.md
      - notebooks/05_fit_a_larger_model.md
  - Reference:
      - Overview: reference.md
      - reference/step.md
      - reference/optimizers.md
      - reference/presets.md
      - reference/schedules.md
      - reference/groups.md
      - reference/accumulation.md
      - reference/wrappers.md
      - reference/inspection.md
      - reference/files.md
      - reference/extend.md
  - Going further:
      - extending.md
      - checkpoint-format.md
      - changelog.md
      - contributing.md
      - rewriter.md
