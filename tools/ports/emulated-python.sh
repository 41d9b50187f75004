#!/bin/sh
# aarch64.sh copies this beside the system that it unpacks.
system=$(dirname "$0")/system
PYTHONHOME=$system/usr exec qemu-aarch64 -L "$system" -0 "$0" "$system/usr/bin/python3.11" "$@"
