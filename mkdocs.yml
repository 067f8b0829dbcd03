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
      - Start:
          - guides/certifying.md
          - guides/choosing-sigma.md
          - guides/why-abstain.md
          - guides/why-refused.md
          - guides/migrating.md
      - Bring a model:
          - guides/pytorch.md
          - guides/hugging-face.md
          - guides/other-models.md
          - guides/denoising.md
          - guides/checkpoints.md
      - Train:
          - guides/training.md
          - guides/fine-tuning.md
          - guides/own-training.md
          - guides/gradients.md
      - Bring data:
          - guides/evaluating.md
          - guides/images.md
          - guides/tables.md
          - guides/table-files.md
      - Read the results:
          - guides/comparing.md
          - guides/auditing.md
          - guides/exploring.md
          - guides/runs.md
      - Go faster, and serve:
          - guides/going-faster.md
          - guides/estimating.md
          - guides/cascades.md
          - guides/quantizing.md
          - guides/clusters.md
          - guides/serving.md
      - Certify other things:
          - guides/kinds.md
          - guides/means.md
          - guides/noise.md
          - guides/own-noise.md
  - Explanation:
      - explanation/guarantee.md
      - explanation/proofs.md
      - explanation/guards.md
      - explanation/numerics.md
      - explanation/estimates.md
      - explanation/training.md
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
            extensions: [docs/hooks/fields.py]
