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
            filters: ["!^_", "!^on_", "!^take_mirrored_inputs$", "!^swap_removed_part$", "!^check_values$", "!^details$", "^__call__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - projects.md
  - Find:
      - audit.md
  - Fix:
      - compare.md
      - objectives.md
      - groups.md
      - tagging.md
  - Ship:
      - decisions.md
      - images.md
      - command-line.md
      - configs.md
  - The two methods:
      - fax.md
      - selmix.md
      - gain.md
      - distributed.md
  - Results:
      - Summary: results.md
      - results-audit.md
      - results-compare.md
      - results-decisions.md
      - results-tagging.md
      - results-fax.md
      - results-selmix.md
      - results-selmix-recipe.md
      - speed.md
      - limits.md
  - Reference:
      - api.md
      - reference/main.md
      - reference/focus.md
      - reference/objectives.md
      - reference/schedules.md
      - reference/plots.md
      - reference/recipes.md
      - glossary.md
  - About:
      - contributing.md
      - credits.md
