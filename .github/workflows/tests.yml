name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}, torch ${{ matrix.torch || 'as pinned' }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11" }
          - { os: macos-latest, python: "3.12" }
          - { os: windows-latest, python: "3.12" }
          - { os: ubuntu-latest, python: "3.13", torch: "2.11" }
          - { os: ubuntu-latest, python: "3.14", torch: newest }
    defaults:
      run:
        shell: bash
    env:
      TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install as a learner would, and check the machine
        if: ${{ !matrix.torch }}
        run: python start.py doctor --cpu
      - name: Install Chromium for the browser tests
        if: ${{ runner.os == 'Linux' }}
        run: |
          python -m pip install -c constraints.txt playwright
          python -m playwright install --with-deps chromium
          echo "CLINIC_REQUIRE_BROWSER=1" >> "$GITHUB_ENV"
      - name: Lint, check types and test
        run: python start.py test --cpu ${TORCH:+--torch "$TORCH"}
