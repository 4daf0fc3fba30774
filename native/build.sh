#!/bin/sh
# Builds a llama-cpp-python wheel in OUTPUT_DIRECTORY from the pinned source.
# CC, CXX and CMAKE_ARGS apply.
# Usage: native/build.sh patched|stock OUTPUT_DIRECTORY
set -eu
native_directory=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python}
output_directory=$2

rm -rf "$output_directory"
mkdir -p "$output_directory/source"
"$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python --require-hashes \
    --requirement "$native_directory/source.txt" --dest "$output_directory"
tar -xzf "$output_directory"/*.tar.gz -C "$output_directory/source" --strip-components 1

if [ "$1" = patched ]; then
    llama_directory="$output_directory/source/vendor/llama.cpp"
    cat "$native_directory"/patches/*.patch | patch -p1 --fuzz=0 -d "$llama_directory"
    cp -R "$native_directory/exact" "$llama_directory/ggml/src/ggml-cpu/"
    cp "$native_directory/vectors.h" "$llama_directory/ggml/src/ggml-cpu/exact/"
    # A local version label, so that manifests record which build ran.
    label=hedgelens.h$(cat "$native_directory"/patches/*.patch "$native_directory"/exact/* \
        "$native_directory/vectors.h" | cksum | cut -d ' ' -f 1)
    sed -i.stock "s/^\(__version__ = \".*\)\"/\1+$label\"/" "$output_directory/source/llama_cpp/__init__.py"
fi

echo "Compiling llama.cpp, which takes a few minutes."
"$python" -m pip wheel --quiet --no-deps --wheel-dir "$output_directory" "$output_directory/source" \
    -C cmake.define.LLAVA_BUILD=OFF -C "cmake.define.CMAKE_PROJECT_INCLUDE=$native_directory/lean.cmake"
rm -rf "$output_directory/source"
