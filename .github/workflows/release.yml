# A tag such as v0.1.0 builds every distribution and publishes it, by trusted publishing.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  build:
    runs-on: ubuntu-latest
    outputs:
      members: ${{ steps.members.outputs.members }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Check that every version is the tag's
        run: |
          for member in areno-*; do
            grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" "$member/pyproject.toml" ||
              { echo "$member is not at $GITHUB_REF_NAME"; exit 1; }
          done
          ! grep -ohE '"areno-[a-z-]+==[^"]+' areno-*/pyproject.toml | grep -vF "==${GITHUB_REF_NAME#v}"
      - name: Build
        run: |
          pip install build cibuildwheel
          for member in areno-*; do python -m build --outdir "dist/$member" "$member"; done
          # That wheel is for this runner's Linux alone.
          rm dist/areno-kernels/*.whl
          cibuildwheel --output-dir dist/areno-kernels areno-kernels
          # A library that fails to compile is left out, so that a user's install still works.
          for target in portable avx2 avx512; do
            unzip -l dist/areno-kernels/*.whl "areno_kernels/cpu/_$target.*so"
          done
      - id: members
        run: echo "members=$(printf '%s\n' areno-* | jq -Rnc '[inputs]')" >> "$GITHUB_OUTPUT"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  publish:
    needs: [ci, build]
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        member: ${{ fromJSON(needs.build.outputs.members) }}
    environment: ${{ matrix.member }}
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: dist/${{ matrix.member }}
