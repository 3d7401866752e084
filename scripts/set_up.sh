#!/bin/sh
# Installs the checkout into .venv, if anything has changed. An argument names extras: dev,bench.
set -eu
cd "$(dirname "$0")/.."

extra=${1:-}
venv_python=.venv/bin/python
stamp=.venv/deltafin-stamp           # What the last finished install was made from.
place=.venv/deltafin-place           # Where .venv was made: its scripts hold that path.
installing=.venv/deltafin-installing # Outlives only an interrupted install.

say() {
    printf '%s\n' "$1" >&2
}

has_uv() {
    command -v uv >/dev/null
}

# By content, so that switching branches and back compiles nothing.
fingerprint() {
    for file in pyproject.toml setup.py constraints.txt */*/csrc/*; do
        [ ! -f "$file" ] || cksum "$file"
    done | cksum
}

identify() {
    "$1" -c 'import os, sys; print(os.path.realpath(sys.base_prefix), sys.version)' 2>/dev/null
}

venv_is_usable() {
    identity=$(identify $venv_python) || return 1
    [ ! -f $place ] || [ "$(cat $place)" = "$(pwd -P)" ] || return 1
    [ -z "${PYTHON:-}" ] || [ "$(identify "$PYTHON")" = "$identity" ]
}

make_venv() {
    say "Creating .venv with $1."
    rm -rf .venv
    mkdir .venv
    echo unfinished >$place
    if has_uv; then
        uv venv --quiet --allow-existing --python "$1" .venv
    else
        "$1" -m venv .venv
    fi
    pwd -P >$place
}

install() {
    set -- --quiet -c constraints.txt -e ".${extra:+[$extra]}"
    # An interrupted installer can leave a package that looks complete and is not.
    if has_uv; then
        [ ! -f $installing ] || set -- --reinstall "$@"
        # uv would not notice a change in the C sources.
        set -- uv pip install --python $venv_python --reinstall-package deltafin "$@"
    else
        [ ! -f $installing ] || set -- --ignore-installed "$@"
        # A .venv that uv made has no pip.
        $venv_python -c 'import pip' 2>/dev/null || $venv_python -m ensurepip >/dev/null
        set -- $venv_python -m pip install --quiet --disable-pip-version-check "$@"
    fi
    say "Installing Deltafin${extra:+ and its development tools} into .venv."
    say "The first time, this takes a minute or two."
    # Python would prefer a module that was built for its own release alone.
    rm -f $stamp client/*/_*.cpython-*.so tiers/*/_*.cpython-*.so
    : >$installing
    "$@" || {
        say "The install did not finish. Run make again to retry."
        exit 1
    }
    rm $installing
}

sources=$(fingerprint)
if venv_is_usable; then
    case $(cat $stamp 2>/dev/null) in "$sources $extra"*) exit 0 ;; esac
    PYTHON=$venv_python sh scripts/check_prerequisites.sh >/dev/null
else
    python=$(sh scripts/check_prerequisites.sh)
    # Past any .venv, since an activated one is about to be removed.
    make_venv "$("$python" -c 'import os, sys; print(os.path.realpath(sys.executable))')"
fi
install
echo "$sources $extra" >$stamp
