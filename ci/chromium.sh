#!/bin/sh
# Finds or installs the browser that the tests of the HTML report need, and prints it as a NAME=value line.
set -eu

find_browser() {
  command -v "${CHROMIUM:-chromium}" || command -v chromium-browser || command -v google-chrome
}

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo --non-interactive "$@"; fi
}

if ! find_browser >/dev/null; then
  { as_root apt-get update -qq && as_root apt-get install -qq -y --no-install-recommends chromium; } >&2 || {
    echo "ci/chromium.sh: Chromium is missing. On Debian: apt-get install chromium. Or name a browser in CHROMIUM." >&2
    exit 1
  }
fi

echo "CHROMIUM=$(find_browser)"
