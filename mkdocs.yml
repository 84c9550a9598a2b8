# The settings of the manual's site. `make docs` builds it with Zensical.
site_name: dotime
site_description: SQL, Polars and NumPy over causal time-series benchmarks
use_directory_urls: false # so that the links also work when site/ is opened as files

theme:
  font: false # web fonts would be fetched from Google
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

# Only syntax that GitHub also shows, apart from the anchors of the generated pages.
markdown_extensions:
  - attr_list
  - tables
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - awesome-nav # reads docs/.nav.yml
  - macros: # only for docs/changelog.md
      render_by_default: false
      module_name: manual/macros
      on_error_fail: true
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [manual/docstrings.py]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, returns_multiple_items: false }
