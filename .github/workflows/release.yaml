# A tag such as v0.1.0 publishes the image and the chart as packages of this repository, and the wheel as a release.
name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  test:
    uses: ./.github/workflows/ci.yaml

  release:
    needs: test
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: write
      packages: write
    steps:
    - uses: actions/checkout@v4
      with:
        persist-credentials: false
    - uses: actions/setup-python@v5
      with:
        python-version: "3.11"
    - uses: azure/setup-helm@v4
      with:
        version: v3.19.0

    - name: Check that the tag, the package and the chart have one version
      run: |
        version=${GITHUB_REF_NAME#v}
        grep --line-regexp --fixed-strings "version = \"$version\"" pyproject.toml
        grep --line-regexp --fixed-strings "version: $version" chart/Chart.yaml
        grep --line-regexp --fixed-strings "appVersion: $version" chart/Chart.yaml
        echo "VERSION=$version" >> "$GITHUB_ENV"
        echo "IMAGE=ghcr.io/${GITHUB_REPOSITORY,,}" >> "$GITHUB_ENV"

    - name: Build the wheel, and run it outside the checkout
      run: |
        python -m pip wheel --no-deps --wheel-dir dist .
        python -m venv "$RUNNER_TEMP/venv"
        "$RUNNER_TEMP/venv/bin/pip" install dist/*.whl
        cd "$RUNNER_TEMP" && venv/bin/gpuledger report --demo -o html > page.html

    - name: Build the chart, with this image as its default
      run: |
        sed --in-place "s|^  repository: \"\"|  repository: $IMAGE|" chart/values.yaml
        helm lint --strict --kube-version 1.34.0 chart
        helm package --destination dist chart

    - name: Build the image, and run it as the chart does
      run: |
        docker build --file Containerfile --tag "$IMAGE:$VERSION" \
          --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
        docker run --rm --read-only --cap-drop ALL --network none "$IMAGE:$VERSION" report --demo

    - name: Publish
      env:
        GH_TOKEN: ${{ github.token }}
      run: |
        docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
        helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
        docker push "$IMAGE:$VERSION"
        helm push dist/*.tgz "oci://$IMAGE/charts"
        gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
