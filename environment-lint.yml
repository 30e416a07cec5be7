# The tools that `make lint` and `make format` install into .env/lint.
name: octile-lint
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang-tools=22  # The first whose clang-tidy skips system headers, which makes it three times as fast.
  - clang-22  # Holds the compiler's own headers, which clang-tidy needs.
  - python>=3.11
  - ruff>=0.16,<0.17
  - mypy>=2.3,<3
  - numpy>=2  # For its type annotations.
