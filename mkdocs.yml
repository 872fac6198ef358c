site_name: glassrun
use_directory_urls: false
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: source/
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
plugins: [search]
extra_css: [site.css]
extra:
  polyfills: [search.js]  # Loaded before the theme's own script.
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
nav:
  - index.md
  - Start: [installing.md, tutorial.md, concepts.md, changelog.md, migrating.md]
  - Question a run: [recording.md, recording-safety.md, check.md, debugging.md, errors.md, probes.md, summaries.md]
  - Bring your data: [fine-tuning.md, fit.md, your-data.md, pretrained.md, records.md, kinds.md]
  - Train your own model: [training.md, evaluation.md, resuming.md, updates.md, mixtures.md, tuning.md, secrets.md]
  - Use what ships: [recipes.md, text.md, dnc.md]
  - Use the result: [predict.md, serve.md, export.md]
  - Scale up: [gpu.md, distributed.md, buckets.md]
  - Reference:
      - reference/python.md
      - reference/commands.md
      - reference/recipes.md
      - formats.md
      - benchmarks.md
      - architecture.md
      - contributing.md
