# Copy to .github/workflows/, and set the repository variable DEPLOYKIT to a git URL or a path that pip can install.
name: parity
on: [pull_request]
permissions:
  contents: read
jobs:
  parity:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
        with:
          lfs: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"
      - run: pip install "$DEPLOYKIT" ultralytics
        env:
          DEPLOYKIT: ${{ vars.DEPLOYKIT }}
      - run: >-
          deploykit check best.pt best_deploy --code .
          --junit parity.xml --report parity.html --markdown "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: parity
          path: parity.*
