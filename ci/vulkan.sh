#!/bin/sh
# Installs what the Vulkan tests need, and prints their environment as NAME=value lines.
#
# Debian 12's own lavapipe has no sparse binding, and its validation layer misses hazards across
# submissions, so both come from conda-forge. Only the loader is the system's.
#
# `ci/vulkan.sh swiftshader` selects SwiftShader instead of lavapipe. Debian ships it with Chromium.
set -eu

packages="mesa-lavapipe>=26 vulkan-validation-layers>=1.4.341"
prefix=${XDG_CACHE_HOME:-$HOME/.cache}/devheap/vulkan
lavapipe=$prefix/share/vulkan/icd.d/lvp_icd.$(uname -m).json
swiftshader=${SWIFTSHADER_ICD:-/usr/lib/chromium/vk_swiftshader_icd.json}
layers=$prefix/share/vulkan/explicit_layer.d

fail() {
  printf 'ci/vulkan.sh: %s\n' "$1" >&2
  exit 1
}

has_loader() {
  PATH=$PATH:/sbin ldconfig -p | grep -q 'libvulkan\.so\.1 '
}

has_packages() {
  [ -f "$lavapipe" ] && [ -f "$prefix/lib/libvulkan_lvp.so" ] &&
    [ -f "$layers/VkLayer_khronos_validation.json" ] && [ -f "$prefix/lib/libVkLayer_khronos_validation.so" ]
}

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo --non-interactive "$@"; fi
}

apt_install() {
  { as_root apt-get update -qq && as_root apt-get install -qq -y --no-install-recommends "$1"; } >&2
}

case ${1:-lavapipe} in
  lavapipe) driver=$lavapipe ;;
  swiftshader)
    driver=$swiftshader
    [ -f "$driver" ] || { apt_install chromium-common && [ -f "$driver" ]; } ||
      fail "SwiftShader ($driver) is missing. On Debian: apt-get install chromium-common.
  Elsewhere, set SWIFTSHADER_ICD to the vk_swiftshader_icd.json that comes with Chromium or Chrome."
    ;;
  *) fail "unknown driver '$1': expected lavapipe or swiftshader" ;;
esac

has_loader || apt_install libvulkan1 ||
  fail "the Vulkan loader (libvulkan.so.1) is missing. On Debian or Ubuntu: apt-get install libvulkan1"

if ! has_packages; then
  { micromamba create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge $packages >&2 && has_packages; } ||
    fail "lavapipe and the validation layer are missing. Install micromamba and run this again, or run:
  conda create -p $prefix -c conda-forge mesa-lavapipe vulkan-validation-layers"
fi

echo "VK_ICD_FILENAMES=$driver"
echo "VK_LAYER_PATH=$layers"
# The layer's manifest names a bare file, which an older layer of the system could supply instead.
echo "LD_LIBRARY_PATH=$prefix/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
