#!/bin/sh
# Installs Veridical into .venv, on the Python version in .python-version.
# Usage: sh install.sh [EXTRA[,EXTRA...]]
set -eu
cd "$(dirname "$0")"
python_version=$(cat .python-version)

if [ -e .venv ] && [ ! -x ".venv/bin/python$python_version" ]; then
    echo "install.sh: .venv is not a Python $python_version environment: remove it and retry" >&2
    exit 1
fi

if uv --version > /dev/null 2>&1; then
    uv=uv
else
    temp_directory=$(mktemp -d)
    trap 'rm -rf "$temp_directory"' EXIT
    # Outside the clone, where pyenv does not demand the version that uv has yet to install.
    (cd "$temp_directory" && python3 -m venv . && bin/python -m pip install --quiet uv)
    uv=$temp_directory/bin/uv
fi

# --seed adds pip, which the error message for a missing extra names.
[ -e .venv ] || "$uv" venv --seed --python "$python_version" .venv
# These three extras are small, so a clone always has them.
"$uv" pip install --python .venv --editable ".[measure,openai,predict${1:+,$1}]"
