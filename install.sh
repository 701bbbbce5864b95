#!/usr/bin/env bash
# Create a virtual environment from a requirements file:  ./install.sh .venv requirements.txt
# A third argument, such as 3.11, names the Python for a library that has no build for the current one.
set -euo pipefail
directory=$1 requirements=$2 older_version=${3:-}

if [ -n "$older_version" ]; then
  python=python$older_version
  export PYENV_VERSION=$older_version  # otherwise pyenv offers only the version in .python-version
  if ! "$python" --version > /dev/null 2>&1; then
    echo "error: $requirements needs $python on PATH. Install it, or pass PEER=... for an environment of your own." >&2
    exit 2
  fi
elif python3.15 --version > /dev/null 2>&1; then
  python=python3.15
elif python3 -c 'import sys; sys.exit(sys.version_info < (3, 15))'; then
  python=python3
else
  echo "error: this needs Python 3.15 or later, and python3 is $(python3 --version 2>&1)." \
    "Put python3.15 on PATH, or pass PYTHON=... for an environment of your own." >&2
  exit 2
fi
echo "Installing into $directory: $(sed 's/#.*//' "$requirements" | xargs)"
echo "On Linux, torch's default CUDA build takes about 6 GB. docs/scripts.md shows how to get the CPU build."
"$python" -m venv "$directory"
"$directory/bin/python" -m pip install --quiet --disable-pip-version-check --requirement "$requirements"
touch "$directory/installed"
