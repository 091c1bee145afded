#!/usr/bin/env bash
# Stands in for ssh between the test hosts of hosts.py. Host i is named hosti.
# Usage: enter_host.sh PREFIX [SSH OPTIONS] ADDRESS COMMAND
set -euo pipefail

address="${*: -2:1}"
number="${address##*.}"
exec ip netns exec "$1$number" unshare --uts sh -c "hostname host$number && ${*: -1}"
