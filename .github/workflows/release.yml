# Builds a wheel for each platform, tries it as a user would, and drafts a release for a tag.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      - run: pip install 'cibuildwheel>=4,<5' abi3audit uv
      - run: cibuildwheel --output-dir dist
      - run: abi3audit --strict dist/*.whl
      # Not in cibuildwheel's container, whose glibc is older than MLX needs.
      - name: Install it on the oldest and the newest Python
        env:
          DELTAFIN_BACKEND: native
        run: |
          for python in 3.11 3.15; do
            uv tool install --force --python "$python" dist/*.whl
            "$(uv tool dir --bin)/deltafin" doctor backend direct-io memory model
          done
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: dist/*.whl

  draft:
    if: github.ref_type == 'tag'
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - run: pipx run build --sdist
      - name: Draft the release, if the tag is the package's version
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          test -f "dist/deltafin-${GITHUB_REF_NAME#v}.tar.gz"
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes dist/*
