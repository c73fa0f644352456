#!/usr/bin/env bash
# Functions that write an OCI image archive with tar, gzip and sha256sum. To be sourced.

# The same files give the same bytes, whoever packs them and whenever.
reproducible_tar() {
  LC_ALL=C tar --format=ustar --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner --mode=u=rwX,go=rX "$@"
}

sha256() {
  sha256sum | cut -d' ' -f1
}

# oci_blob LAYOUT TYPE: stores standard input, and prints the fields of its descriptor.
oci_blob() {
  local blobs=$1/blobs/sha256 digest
  cat >"$blobs/new"
  digest=$(sha256 <"$blobs/new")
  mv "$blobs/new" "$blobs/$digest"
  printf '"mediaType":"application/vnd.oci.image.%s","digest":"sha256:%s","size":%d' \
    "$2" "$digest" "$(stat -c %s "$blobs/$digest")"
}

# oci_archive ROOTFS NAME:TAG CONFIG ARCHIVE: packs a folder as an image of one layer, for this machine's
# architecture. CONFIG is the JSON of the image's `config` field.
oci_archive() (
  set -euo pipefail
  shopt -s inherit_errexit
  rootfs=$1 reference=$2 settings=$3 archive=$4
  case $(uname -m) in
    x86_64) architecture=amd64 ;;
    aarch64) architecture=arm64 ;;
    *) echo "no image can be built for $(uname -m)" >&2 && exit 1 ;;
  esac
  platform="\"architecture\":\"$architecture\",\"os\":\"linux\""
  layout=$(mktemp -d)
  trap 'rm -rf "$layout"' EXIT
  mkdir -p "$layout/blobs/sha256"

  reproducible_tar -C "$rootfs" -cf "$layout/layer" .
  layer=$(gzip --no-name <"$layout/layer" | oci_blob "$layout" layer.v1.tar+gzip)
  config=$(printf '{%s,"config":%s,"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
    "$platform" "$settings" "$(sha256 <"$layout/layer")" | oci_blob "$layout" config.v1+json)
  manifest=$(printf '{"schemaVersion":2,"mediaType":"%s","config":{%s},"layers":[{%s}]}' \
    application/vnd.oci.image.manifest.v1+json "$config" "$layer" | oci_blob "$layout" manifest.v1+json)
  # containerd and Docker name the image by the first annotation; skopeo and podman by the second.
  names="\"io.containerd.image.name\":\"$reference\",\"org.opencontainers.image.ref.name\":\"${reference##*:}\""
  printf '{"schemaVersion":2,"mediaType":"%s","manifests":[{%s,"platform":{%s},"annotations":{%s}}]}' \
    application/vnd.oci.image.index.v1+json "$manifest" "$platform" "$names" >"$layout/index.json"
  printf '{"imageLayoutVersion":"1.0.0"}' >"$layout/oci-layout"
  reproducible_tar -C "$layout" -cf "$archive" oci-layout index.json blobs
)
