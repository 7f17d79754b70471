#!/usr/bin/env bash
# Runs the README's first example with the fastconv of the given environment, where no compiler can be found.
set -euo pipefail
programs=$(cd "$1/bin" && pwd)
example=$(awk '/^```sh/ { inside = 1; next } inside && /^```/ { exit } inside && /^fastconv /' "$(dirname "$0")/../README.md")
test -n "$example"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
PATH=$programs "$BASH" -exc "$example"
