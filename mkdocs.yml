site_name: smoothjax
site_description: Randomized smoothing in JAX
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Home: index.md
  - Guides:
      - certifying.md
      - training.md
      - gradients.md
      - exploring.md
      - evaluating.md
      - estimating.md
      - runs.md
      - comparing.md
      - guides/tables.md
      - guides/auditing.md
      - quantizing.md
      - scaling.md
      - noise.md
      - kinds.md
      - pytorch.md
      - denoising.md
  - Look up:
      - guarantee.md
      - migrating.md
      - formats.md
      - benchmarks.md
      - training-results.md
      - api.md
      - references.md
      - changelog.md
  - Contribute: [architecture.md]

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            filters: ["!^_"]
