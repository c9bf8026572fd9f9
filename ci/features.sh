#!/bin/sh
# Checks that the facade's backends build alone, together and not at all, and that each pulls in only its own.
set -eu
cd "$(dirname "$0")/.."

# Pairs of a feature and a crate that must be built with that feature, and never without it.
owned="cuda:devheap-cuda cuda:cudarc xpu:devheap-xpu vulkan:devheap-vulkan vulkan:ash host:devheap-host sim:devheap-sim exec:devheap-exec"

fail() {
  echo "ci/features.sh: with the features [$features], $1" >&2
  exit 1
}

for features in "" cuda xpu vulkan exec cuda,xpu cuda,vulkan xpu,vulkan cuda,xpu,vulkan; do
  crates=$(cargo tree --locked -p devheap --no-default-features --features "$features" -e no-dev --prefix none)
  for pair in $owned; do
    case ",$features," in
      *",${pair%:*},"*) echo "$crates" | grep -q "^${pair#*:} " || fail "${pair#*:} is missing" ;;
      *) ! echo "$crates" | grep -q "^${pair#*:} " || fail "${pair#*:} is pulled in" ;;
    esac
  done
  ! echo "$crates" | grep -q '^devheap-standin' || fail "a stand-in driver is pulled in"
done

for features in "" cuda xpu vulkan exec cuda,xpu,vulkan; do
  echo "features: [$features]"
  cargo check --locked --quiet -p devheap --no-default-features --features "$features"
done
cargo check --locked --quiet -p devheap-cli --no-default-features
