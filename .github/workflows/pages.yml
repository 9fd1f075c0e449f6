# Publishes the live edition. It needs one setting: Settings > Pages > Source > GitHub Actions.
name: Pages

on:
  push:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: pages-${{ github.ref }}

jobs:
  build:
    if: ${{ github.ref_name == github.event.repository.default_branch }}
    runs-on: ubuntu-latest
    timeout-minutes: 90
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Point the badges at this repository
        run: python start.py --cpu link --ref clinic-colab
      - name: Record the panels and write the pages
        run: python start.py export html "$RUNNER_TEMP/site" --live
      # Colab opens a notebook from a branch, so the linked notebooks get one, which each run replaces.
      - name: Publish the notebooks that the badges open
        run: |
          git checkout --quiet --orphan clinic-colab
          git rm --quiet -r --cached .github
          git -c user.name="$GITHUB_ACTOR" -c user.email="$GITHUB_ACTOR@users.noreply.github.com" \
            commit --quiet --all --message "Link the notebooks to Colab"
          git push --force origin clinic-colab
      - uses: actions/upload-pages-artifact@v4
        with:
          path: ${{ runner.temp }}/site

  deploy:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - id: deployment
        uses: actions/deploy-pages@v4
