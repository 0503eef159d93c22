site_name: lightning-fax
site_description: For when a PyTorch Lightning classifier learns the wrong thing
use_directory_urls: false # so that the built site also opens from a folder
theme:
  name: material
  font: false # the site loads nothing from other hosts
  palette: {primary: blue grey, accent: blue}
  features: [navigation.sections, navigation.footer, content.code.copy]
extra_css: [css/wide.css]
markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            extensions: [docs/link_names.py]
            filters: ["!^_", "!^on_", "!^take_mirrored_inputs$", "!^forget_donors$", "!^swap_removed_part$", "!^check_values$", "!^details$", "^__call__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            signature_crossrefs: true
            show_source: false
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Home: index.md
  - The two callbacks:
      - fax.md
      - selmix.md
      - projects.md
      - configs.md
      - distributed.md
  - Find, fix and decide:
      - tutorial.md
      - audit.md
      - new-data.md
      - compare.md
      - objectives.md
      - groups.md
      - tagging.md
      - held-out.md
      - decisions.md
  - Without Python:
      - images.md
      - command-line.md
  - Results:
      - Summary: results.md
      - results-fax.md
      - results-selmix.md
      - results-selmix-recipe.md
      - results-audit.md
      - results-compare.md
      - results-decisions.md
      - results-tagging.md
      - speed.md
      - limits.md
  - Reference:
      - reference/main.md
      - reference/focus.md
      - reference/objectives.md
      - reference/schedules.md
      - reference/plots.md
      - reference/recipes.md
      - gain.md
  - About:
      - contributing.md
      - credits.md
