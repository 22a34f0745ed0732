name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tox:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # The tests of the web view, of the LaTeX export and on the stand-in accelerator skip without these.
      - name: Provide a browser, LaTeX and a C++ compiler
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq --no-install-recommends texlive-latex-base g++
          # Ubuntu's Chromium is a snap, which cannot read the tests' files in /tmp. The runner comes with Chrome.
          browser=$(command -v google-chrome)
          echo "CHROMIUM=$browser" >> "$GITHUB_ENV"
      - run: python -m pip install tox tox-uv
      - run: tox
