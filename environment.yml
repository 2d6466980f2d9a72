name: uqnb
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - make
  - pip
  # conda-forge lacks Python 3.15 builds of the pinned torch, pyarrow, numpy and scipy, so the libraries come from pip.
  - pip:
      - --constraint constraints.txt
      - --editable .[test]
