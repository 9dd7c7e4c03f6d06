# `make docs` builds the manual into site/. It loads nothing from other hosts.
site_name: batchers
site_description: A DataLoader for reinforcement learning, and a course built on it
strict: true
use_directory_urls: false # so that site/index.html also opens as a file
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]

hooks: [docs/lessons.py] # adds the course, and typesets its mathematics
exclude_docs: "*.py\n__pycache__/"
extra_css: [lessons.css]

markdown_extensions:
  - md_in_html
  - pymdownx.arithmatex: { generic: true, tex_inline_wrap: ["", ""], tex_block_wrap: ["", ""] }
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: first-steps.md
  - How to:
      - Train a ready-made algorithm:
          - training.md
          - own-parts.md
          - recipes.md
          - experiments.md
          - learners.md
      - Write your own loop:
          - agents.md
          - batchers.md
          - losses.md
          - off-policy.md
          - compiling.md
          - vector-environments.md
          - backends.md
      - Take on a harder task:
          - players.md
          - sets.md
          - goals.md
          - datasets.md
          - language-models.md
          - examples.md
  - Explanations:
      - episode-ends.md
      - faults.md
      - speed.md
      - Algorithms:
          - algorithms/index.md
          - algorithms/scores.md
          - algorithms/reinforce.md
          - algorithms/a2c.md
          - algorithms/ppo.md
          - algorithms/trpo.md
          - algorithms/impala.md
          - algorithms/dqn.md
          - algorithms/ddpg.md
          - algorithms/td3.md
          - algorithms/sac.md
          - algorithms/dpo.md
          - algorithms/bc.md
          - algorithms/iql.md
  - Course:
      - tutorials/README.md
      - tutorials/GLOSSARY.md
  - Teaching:
      - teaching.md
      - grading.md
  - Reference:
      - reference/batches.md
      - reference/batchers.md
      - reference/learning.md
      - reference/agents.md
      - reference/settings.md
      - reference/run-folder.md
      - reference/compiling.md
      - reference/faults.md
      - reference/benchmarks.md
      - reference/grader.md
      - reference/compatibility.md
      - migrating.md
