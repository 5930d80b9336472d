#!/bin/sh
# Print the interpreter for new environments: the version in .python-version if it is installed, otherwise python3.
version=$(cat "$(dirname "$0")/../.python-version")
print_executable='import sys; print(sys.executable)'
# Inside the checkout, a pyenv shim obeys .python-version, so even python3 fails there if that version is missing.
"python$version" -c "$print_executable" 2> /dev/null || (cd / && python3 -c "$print_executable")
