site_name: lightning_layerprof
strict: true
exclude_docs: "*.py"
validation:
  anchors: warn
  omitted_files: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions: [pymdownx.superfences]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - getting-started.md
  - Guides:
      - layers.md
      - slow-run.md
      - memory.md
      - fit.md
      - ci.md
      - any-script.md
      - tensorboard.md
      - gpu.md
      - troubleshooting.md
  - Reference:
      - glossary.md
      - api.md
      - python-api.md
      - columns.md
      - findings.md
      - training.md
      - plans.md
      - comparison.md
      - compile.md
      - traces.md
      - performance.md
      - other-tools.md
      - format.md
      - internals.md
