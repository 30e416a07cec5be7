# What the optional plug-ins need. `make plugins` and `make test` install it into .env/plugins.
name: octile-plugins
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch>=2.4=cpu*
  - openmpi>=4
