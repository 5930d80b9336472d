#!/usr/bin/env bash
# Install the last commit into a new environment outside the checkout, from a git URL and then from a wheel.
# It does not use constraints.txt, so it fails if the latest release of a dependency breaks the package.
# Each time, run every bundle's demo, cut short, and load the shipped weights with the Hub out of reach.
set -euo pipefail
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
python=${PYTHON:-$(cd "$repository" && tools/find_python.sh)}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
"$python" -m venv environment
export PATH=$scratch/environment/bin:$PATH

check() {
  for bundle in $(ls "$repository/bundles"); do
    echo "$1: $bundle"
    HF_HUB_OFFLINE=1 monai-ext demo "$bundle" -o "$1/$bundle" --set minutes=null --set epochs=1 --set steps_per_epoch=5 > log 2>&1 \
      || { cat log; exit 1; }
    test -s "$1/$bundle/evaluation/report.html"
  done
  HF_HUB_OFFLINE=1 python -c "
import sys
from monai_ext.bundle import find_bundle, load_network
for name in sys.argv[1:]:
    assert find_bundle(name).is_relative_to(sys.prefix)
    print(name, sum(weight.numel() for weight in load_network(name).parameters()), 'weights')
" $(cd "$repository/bundles" && ls */models/model.pt | cut -d/ -f1)
}

pip install -qq "git+file://$repository"
check git
pip wheel -qq --no-deps "git+file://$repository"
pip install -qq --no-deps --force-reinstall monai_ext-*.whl
check wheel
