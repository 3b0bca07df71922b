# For a tag such as v0.2.0, builds the wheels and the archive, and attaches them to that tag's release.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the project's version
        run: |
          version=$(sed -nE 's/^project\(ckpt VERSION ([0-9.]+).*/\1/p' CMakeLists.txt)
          if [[ $GITHUB_REF_NAME != "v$version" ]]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but CMakeLists.txt has version $version."
            exit 1
          fi
      - run: ./dev wheel
      - run: tools/release/build archive
      - name: Save with the wheel, and verify that with both copies of ckpt
        run: |
          cd "$RUNNER_TEMP"
          python3 -m venv venv
          venv/bin/pip install "$GITHUB_WORKSPACE"/dist/*abi3*.whl
          mkdir archive
          tar -xf "$GITHUB_WORKSPACE"/dist/*.tar.gz --strip-components 1 -C archive
          venv/bin/python -c "import ckpt; ckpt.save('run', {'count': 1}, step=1)"
          venv/bin/ckpt verify run
          archive/bin/ckpt verify run
      - name: Attach the files
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          if gh release view "$GITHUB_REF_NAME" >/dev/null 2>&1; then
            gh release upload "$GITHUB_REF_NAME" dist/* --clobber
          else
            gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
          fi
