name: CI
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    # Debian, whose chromium is a package and not a snap.
    container: python:3.11-bookworm
    timeout-minutes: 30
    steps:
    - uses: actions/checkout@v4
    - run: .ci/run
