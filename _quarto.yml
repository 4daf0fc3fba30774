# `hedgelens prepare` writes which of the paper and the report is this study's front page.
metadata-files: [paper/figures/site.yml]

project:
  type: website
  output-dir: _site
  pre-render: hedgelens prepare
  render:
    - paper/index.qmd
    - paper/report.qmd
    - paper/explorer.qmd
    - paper/check.qmd

website:
  title: hedgelens
  search: false
  open-graph: true
  twitter-card: { card-style: summary_large_image }
  navbar:
    title: false
    collapse: false
    right:
      - { text: Explorer, href: paper/explorer.qmd }
      - { text: Check, href: paper/check.qmd }
      - { text: PDF, href: paper/hedgelens.pdf }

jupyter: python3
filters:
  - { at: pre-ast, path: paper/generated.lua }

format:
  html:
    theme: [cosmo, paper/theme.scss]
    html-math-method: mathml
    include-in-header: paper/head.html
    toc-location: right-body

# Freezing watches only the page's source, so it would miss changed code and data.
execute:
  freeze: false
  cache: false
  daemon: false
  echo: false
