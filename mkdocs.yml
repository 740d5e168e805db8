site_name: mlm
site_description: Pretrain, adapt and ship text encoders with JAX and Flax.
use_directory_urls: false # So that the built site also opens from disk.
exclude_docs: "*.py*"

theme:
  name: material
  font: false # Nothing is fetched from another host.
  features: [content.code.copy, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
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
            extensions: [docs/doctests.py]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - Tutorials:
      - tutorials/masked_lm.md
      - tutorials/few_labels.md
      - tutorials/search.md
  - How-to guides:
      - how-to/prepare_text.md
      - how-to/pretrain.md
      - how-to/adapt.md
      - how-to/finetune.md
      - how-to/distil.md
      - how-to/clip_text.md
      - how-to/search.md
      - how-to/score.md
      - how-to/onnx.md
      - how-to/compare.md
      - how-to/report.md
      - how-to/hidden_states.md
      - how-to/accelerators.md
      - how-to/sharding.md
      - how-to/hosts.md
      - how-to/new_block.md
      - how-to/new_objective.md
      - how-to/new_optimizer.md
      - how-to/new_task.md
      - how-to/callbacks.md
      - how-to/own_loop.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/python.md
      - reference/recipes.md
      - reference/tasks.md
      - reference/compute.md
      - reference/text.md
      - reference/task_files.md
      - reference/tokenizers.md
      - reference/models.md
      - reference/formats.md
  - Results:
      - results/speedrun.md
      - results/speed.md
      - results/quality.md
      - results/agreement.md
  - design.md
