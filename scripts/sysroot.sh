#!/bin/sh
# sysroot.sh FOLDER: unpacks there Debian's arm64 packages of the libraries that the build and the
# tests need, unless that is done. apt gets a state of its own, so the system is left as it is.
set -eu
packages='libjansson-dev libzip-dev zlib1g-dev libexpat1-dev libcurl4-openssl-dev libcmocka-dev'
[ "$(cat "$1/installed.txt" 2>/dev/null)" = "$packages" ] && exit 0
echo "Unpacking into $1: $packages"
mkdir -p "$1/apt/lists/partial" "$1/apt/archives/partial"
root=$(realpath "$1")
: >"$root/apt/status"
apt_get() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::State=$root/apt" \
        -o "Dir::State::status=$root/apt/status" -o "Dir::Cache=$root/apt" "$@"
}
apt_get update
# shellcheck disable=SC2086 # one word for each package
apt_get install -y --download-only --no-install-recommends $packages
for package in "$root"/apt/archives/*.deb; do
    dpkg -x "$package" "$root"
done
rm -r "$root/apt"
find "$root" -lname '/*' | while read -r link; do
    ln -sfnr "$root$(readlink "$link")" "$link"
done
echo "$packages" >"$root/installed.txt"
