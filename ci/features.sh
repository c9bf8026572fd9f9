#!/bin/sh
# Checks that the facade's backends build alone, together and not at all, and that each pulls in only its own,
# few crates besides, and none of the command's.
set -eu
cd "$(dirname "$0")/.."

# Pairs of a feature and a crate that must be built with that feature, and never without it.
owned="cuda:devheap-cuda cuda:cudarc xpu:devheap-xpu vulkan:devheap-vulkan vulkan:ash host:devheap-host sim:devheap-sim exec:devheap-exec"

# What the command and the file readers use, and an engine should not have to build.
commands="base64 clap clap_complete csv devheap-cli devheap-trace env_logger flate2 indicatif serde serde_json sha2 sysinfo tempfile"

# Other people's crates that the facade may build with one backend, macros and their helpers included.
most=25

crates_with() {
  cargo tree --locked -p devheap --no-default-features --features "$1" -e no-dev --prefix none
}

fail() {
  echo "ci/features.sh: with the features [$features], $1" >&2
  exit 1
}

for features in "" cuda xpu vulkan exec cuda,xpu cuda,vulkan xpu,vulkan cuda,xpu,vulkan; do
  crates=$(crates_with "$features")
  for pair in $owned; do
    case ",$features," in
      *",${pair%:*},"*) echo "$crates" | grep -q "^${pair#*:} " || fail "${pair#*:} is missing" ;;
      *) ! echo "$crates" | grep -q "^${pair#*:} " || fail "${pair#*:} is pulled in" ;;
    esac
  done
  ! echo "$crates" | grep -q '^devheap-standin' || fail "a stand-in driver is pulled in"
done

for features in cuda xpu vulkan host sim; do
  crates=$(crates_with "$features")
  for crate in $commands; do
    ! echo "$crates" | grep -q "^$crate " || fail "$crate is pulled in"
  done
  count=$(echo "$crates" | grep -v '^devheap' | cut -d ' ' -f 1,2 | sort -u | wc -l)
  echo "dependencies with [$features]: $count"
  [ "$count" -le "$most" ] || fail "there are more than $most dependencies"
done

for features in "" cuda xpu vulkan exec cuda,xpu,vulkan; do
  echo "features: [$features]"
  cargo check --locked --quiet -p devheap --no-default-features --features "$features"
done
cargo check --locked --quiet -p devheap-cli --no-default-features
