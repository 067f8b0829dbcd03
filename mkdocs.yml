site_name: smoothjax
site_description: Randomized smoothing in JAX
use_directory_urls: false

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.tabs  # One for each part of the manual.
    - navigation.sections

extra_css: [style.css]
exclude_docs: "*.py"
hooks: [docs/hooks/mathematics.py, docs/hooks/notebooks.py]
watch: [notebooks]

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/first-certificate.md
      - tutorials/how-smoothing-works.md
      - tutorials/pytorch-to-table.md
      - Notebooks:
          - notebooks/1-gaussian-shift-bound.md
          - notebooks/2-certify-a-model.md
          - notebooks/3-train-for-radius.md
          - notebooks/4-other-shapes.md
          - notebooks/5-real-photographs.md
          - notebooks/6-more-certificates.md
          - notebooks/7-differentiate-the-radius.md
  - Guides:
      - guides/certifying.md
      - guides/training.md
      - guides/gradients.md
      - guides/exploring.md
      - guides/evaluating.md
      - guides/estimating.md
      - guides/runs.md
      - guides/comparing.md
      - guides/tables.md
      - guides/auditing.md
      - guides/quantizing.md
      - guides/scaling.md
      - guides/noise.md
      - guides/kinds.md
      - guides/means.md
      - guides/pytorch.md
      - guides/other-models.md
      - guides/denoising.md
  - Look up:
      - explanation/guarantee.md
      - guides/migrating.md
  - Reference:
      - Overview: reference/index.md
      - Python:
          - reference/certifying.md
          - reference/certificates.md
          - reference/noise.md
          - reference/bounds.md
          - reference/runs.md
          - reference/reports.md
          - reference/plots.md
          - reference/training.md
          - reference/losses.md
          - reference/models.md
          - reference/networks.md
          - reference/datasets.md
      - reference/commands.md
      - reference/formats.md
      - reference/platforms.md
      - reference/glossary.md
      - reference/benchmarks.md
      - Results of training: reference/training-results.md
      - reference/references.md
      - changelog.md
  - Contribute: [architecture.md]

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - attr_list
  - mkdocs-click
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight: {pygments_lang_class: true}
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
