site_name: estimax
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_source: false
            show_root_heading: true
            show_root_full_path: false
            heading_level: 3
            filters: ["!^_", "!^tree_", "!^(table|task|cached|layout|read|named|response|terms)$"]
nav:
  - index.md
  - tutorial.md
  - How to:
      - how-to/write-a-model.md
      - how-to/pass-data.md
      - how-to/fit-a-batch.md
      - how-to/use-a-gpu.md
      - how-to/get-intervals.md
      - how-to/bootstrap-and-test.md
      - how-to/bound-an-experiment.md
      - how-to/study-an-estimator.md
      - how-to/sample-a-posterior.md
      - how-to/predict.md
      - how-to/use-a-family.md
      - how-to/fit-a-regression.md
      - how-to/compose-a-likelihood.md
      - how-to/search-for-a-signal.md
      - how-to/fit-a-mixture.md
      - how-to/fit-a-mixed-model.md
      - how-to/fit-a-state-space-model.md
      - how-to/fit-a-spatial-field.md
      - how-to/plot-results.md
  - verdicts.md
  - The statistics:
      - statistics/fitting.md
      - statistics/information.md
      - statistics/uncertainty.md
      - statistics/posteriors.md
      - statistics/latent-variables.md
  - coming-from.md
  - coming-from-r.md
  - reference.md
  - performance.md
  - architecture.md
