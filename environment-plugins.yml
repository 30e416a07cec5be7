# What the optional plug-ins need. `make plugins` and `make test` install it into .env/plugins.
name: octile-plugins
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch>=2.4=cpu*
  - libprotobuf=7.35  # As in environment.yml, because a process can hold LibTorch and ONNX with only one protobuf.
  - openmpi>=4
