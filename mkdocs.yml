site_name: pytest-mlnumerics
use_directory_urls: false  # so that site/index.html works from disk

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Compare arrays: closeness.md
      - Set tolerances: tolerances.md
      - Draw tensors: strategies.md
      - Check gradients: gradients.md
      - Choose devices and dtypes: markers.md
      - Check a kernel against plain code: reference.md
      - Keep a result from drifting: goldens.md
      - Check a port or an export: ports.md
      - Declare a whole suite: suites.md
      - Check memory and layouts: contract.md
      - Check compilation and vmap: transforms.md
      - Test a Triton kernel: triton.md
      - Test sequences: sequences.md
      - Test training: training.md
      - Test random code: random.md
      - Test several ranks: ranks.md
      - Test quantisation: quantization.md
      - Find the layer or the NaN: locating.md
      - Audit a suite: audit.md
      - Move over: migrating.md
      - Extend the plugin: extending.md
  - Explanation:
      - The error model: error-model.md
      - How a check runs your code: calls.md
      - Benchmarks: benchmarks.md
  - Look up:
      - Reference: api.md
      - Failures and what to do: verdicts.md
      - Bugs found in other libraries: library-bugs.md
      - Contributing: contributing.md
