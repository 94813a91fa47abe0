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
  - Findings: findings/index.md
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
