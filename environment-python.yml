# What the tests of the Python package, the tarball and the manual need. `make test` installs it into .env/python.
name: octile-python
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - scikit-build-core>=1
  - nanobind>=2.12
  - pytest
  - numpy>=2
  - pillow
  - markdown-it-py
  - onnx
  - onnxscript
  - onnxruntime=*=*cpu*
  - pytorch>=2.10=cpu*
