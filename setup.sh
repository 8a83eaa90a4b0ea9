#!/usr/bin/env bash
# ./setup.sh        install into .venv
# ./setup.sh demo   install, then train on the bundled sample
# ./setup.sh test   install, then run the tests; further arguments go to pytest
set -euo pipefail
cd "$(dirname "$0")"

case "${1:-}" in
  "" | demo | test) ;;
  *) echo "usage: ./setup.sh [demo | test]" >&2; exit 2 ;;
esac

python="${PYTHON:-python3}"
if [ ! -x .venv/bin/pip ]; then
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    { echo "Python 3.11 or newer is needed; name one with PYTHON=..." >&2; exit 1; }
  "$python" -m venv .venv
fi
if ! cat requirements.txt pyproject.toml | cmp -s - .venv/installed; then
  # The release that the tests run on, unless this environment has a torch already.
  .venv/bin/pip show --quiet torch 2>/dev/null || .venv/bin/pip install torch==2.13.0
  .venv/bin/pip install --editable '.[dev]'
  cat requirements.txt pyproject.toml >.venv/installed
fi

case "${1:-}" in
  demo) .venv/bin/python multitask_classifier.py --data_dir data/sample ;;
  test) .venv/bin/python -m pytest "${@:2}" ;;
  *) echo "Installed. Next: source .venv/bin/activate && python3 multitask_classifier.py --help" ;;
esac
