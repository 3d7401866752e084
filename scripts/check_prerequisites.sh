#!/bin/sh
# Names each missing prerequisite with its remedy, or else prints the Python to use.
# It is a shell script because Python is one of the things that may be missing.
set -u

problems=""

missing() {
    problems="$problems
  - $1
    $2"
}

# Whether the dotted version $1 is at least $2.$3.
at_least() {
    major=${1%%.*}
    minor=${1#*.}
    minor=${minor%%.*}
    case "$major$minor" in "" | *[!0-9]*) return 1 ;; esac
    [ "$major" -gt "$2" ] || { [ "$major" -eq "$2" ] && [ "$minor" -ge "$3" ]; }
}

version_of() {
    "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null
}

find_python() {
    for python in "$@"; do
        version=$(version_of "$python") && at_least "$version" 3 11 && return
    done
    python=""
    if version=$(version_of "$1"); then found="is $version"; else found="was not found"; fi
    missing "Python 3.11 or later: $1 $found." \
        "Install it ($get_python), or name one: make PYTHON=/path/to/python3"
}

check_python() {
    "$python" -c 'import os, sys, sysconfig
sys.exit(not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")))' ||
        missing "The headers of Python $version (Python.h)." \
            "Install them: apt install python$version-dev, or dnf install python$version-devel"
    command -v uv >/dev/null || "$python" -c 'import ensurepip, venv' 2>/dev/null ||
        missing "The venv and ensurepip modules of Python $version." \
            "Install them (apt install python$version-venv), or put uv on the PATH."
}

# Compiles something, since a Mac has a cc that only offers to install the real one.
check_compiler() {
    # Unquoted, because CC may hold arguments.
    # shellcheck disable=SC2086
    echo '#include <stdio.h>' | ${CC:-cc} -x c -fsyntax-only - >/dev/null 2>&1 ||
        missing "A C compiler: ${CC:-cc} was not found or cannot compile." \
            "Install one: $get_compiler"
}

check_linux() {
    libc=$(getconf GNU_LIBC_VERSION 2>/dev/null) || libc="another C library"
    at_least "${libc#glibc }" 2 35 ||
        missing "glibc 2.35 or later, which MLX needs: this system has $libc." \
            "Use Ubuntu 22.04, Debian 12 or later. A container will do."
}

check_macos() {
    release=$(sw_vers -productVersion)
    at_least "$release" 14 0 ||
        missing "macOS 14 or later, which MLX needs: this is $release." \
            "Update it in System Settings."
    # Unlike uname, this tells the truth under Rosetta.
    if [ "$(sysctl -n hw.optional.arm64 2>/dev/null)" != 1 ]; then
        missing "Apple silicon: MLX does not run on an Intel Mac." \
            "Use a Mac with an M-series chip, or Linux."
    elif [ -n "$python" ] &&
        [ "$("$python" -c 'import platform; print(platform.machine())')" != arm64 ]; then
        missing "A Python for Apple silicon: $python runs under Rosetta." \
            "Install one ($get_python) in a native terminal, and name it: make PYTHON=..."
    fi
}

system=$(uname -s)
if [ "$system" = Darwin ]; then
    get_python="brew install python@3.13"
    get_compiler="xcode-select --install"
else
    get_python="apt install python3.11, or uv python install 3.13"
    get_compiler="apt install build-essential, or dnf install gcc"
fi

if [ -n "${PYTHON:-}" ]; then
    find_python "$PYTHON"
else
    find_python python3 python3.11 python3.12 python3.13 python3.14 python3.15
fi
[ -z "$python" ] || check_python
check_compiler
case $system in
    Linux) check_linux ;;
    Darwin) check_macos ;;
    *) missing "macOS or Linux: this is $system." "On Windows, use WSL 2." ;;
esac

if [ -n "$problems" ]; then
    printf 'Deltafin cannot be set up, because it needs:%s\n' "$problems" >&2
    exit 1
fi
printf '%s\n' "$python"
