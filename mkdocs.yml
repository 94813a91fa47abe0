# Build with `tox -e docs`. The site is written to site/.
site_name: utilcallbacks
site_description: One callback that says whether training runs on the GPU, and why it is slow.
strict: true
use_directory_urls: false  # so that the site can be read from disk, with no server

theme:
  name: readthedocs
  highlightjs: false  # it would come from a CDN, so Pygments highlights the code instead

markdown_extensions:
  - codehilite:
      guess_lang: false
      noclasses: true
  - toc:
      permalink: true

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

# The page of each finding code is reached from findings/index.md.
not_in_nav: |
  /findings/*.md

nav:
  - Home: index.md
  - Quick start: quickstart.md
  - Guide:
      - Check that training uses the GPU: guide/gpu-use.md
      - Find CPU ops: guide/cpu-ops.md
      - Find out why training is slow: guide/slow-training.md
      - Speed up slow input: guide/slow-input.md
      - Size a batch: guide/memory.md
      - Hugging Face and large models: guide/hugging-face.md
      - Monitor your own loop: guide/own-loop.md
      - Train on many GPUs: guide/many-gpus.md
      - Monitor with no code change: guide/no-code-change.md
      - Logs, loggers and CI: guide/logging-and-ci.md
      - Reports and comparisons: guide/reports.md
  - Reference:
      - Findings: findings/index.md
      - The log: reference/log.md
      - Metrics: reference/metrics.md
      - Command line: reference/command-line.md
      - Records: reference/records.md
      - Side effects: reference/side-effects.md
  - API reference:
      - api/index.md
      - Lightning: api/lightning.md
      - Keras: api/keras.md
      - Hugging Face's Trainer: api/transformers.md
      - A PyTorch loop: api/torch.md
      - Reports and errors: api/utilcallbacks.md
      - The HTML page: api/html.md
  - How it works: how-it-works.md
  - Limits: limits.md
  - Accuracy: accuracy.md
  - Overhead: overhead.md
  - Architecture: architecture.md
  - Contributing: contributing.md
