# Installs the tools for other platforms, once, under $cache. Sourced by scripts/test-cross.
# shellcheck shell=bash

cache=${XDG_CACHE_HOME:-$HOME/.cache}/pinlane/cross
rust_version=$(rustc --version | cut -d' ' -f2)
sysroot=$cache/sysroot-$rust_version
mkdir -p "$cache"

# Usage: from_conda DIRECTORY MICROMAMBA_ARGUMENT...
from_conda() {
    local directory=$1
    shift
    [ ! -e "$directory/.complete" ] || return 0
    command -v micromamba >/dev/null || { echo "micromamba is needed to install $*" >&2; return 1; }
    rm -rf "$directory"
    micromamba create --quiet --yes --prefix "$directory" --channel conda-forge "$@" && touch "$directory/.complete"
}

# Builds the standard library from its source. `check` gives enough to type-check, and needs no linker.
# Usage: build_std TARGET build|check
build_std() (
    local target=$1 library=$sysroot/lib/rustlib/$1/lib build=$sysroot/build-$1 source object
    source=$(rustc --print sysroot)/lib/rustlib/src/rust/library
    if [ ! -d "$source" ]; then
        from_conda "$cache/rust-src-$rust_version" --no-deps "rust-src=$rust_version"
        source=$cache/rust-src-$rust_version/lib/rustlib/src/rust/library
    fi
    export RUSTC_BOOTSTRAP=1 CARGO_PROFILE_RELEASE_OPT_LEVEL=1 CARGO_PROFILE_RELEASE_DEBUG=0
    RUSTFLAGS="-Zforce-unstable-if-unmarked -Cembed-bitcode=yes" cargo "$2" --quiet --release --locked \
        --target "$target" --manifest-path "$source/sysroot/Cargo.toml" --features backtrace --target-dir "$build"
    mkdir -p "$library"
    find "$build/$target/release/deps" \( -name '*.rlib' -o -name '*.rmeta' \) -exec cp {} "$library" \;
    if [[ $target = *-windows-gnu ]]; then
        for object in rsbegin rsend; do
            rustc --target "$target" --emit=obj -o "$library/$object.o" "$source/rtstartup/$object.rs"
        done
    fi
    rm -rf "$build"
    touch "$library/.complete"
)

# Sets cargo's variable NAME for one target. Usage: set_for_target TARGET NAME VALUE
set_for_target() {
    local target=${1//-/_}
    export "CARGO_TARGET_${target^^}_$2=$3"
}

# Runs a target's tests through a command, within the time limit. Usage: set_runner TARGET COMMAND...
set_runner() { set_for_target "$1" RUNNER "scripts/time-limit ${*:2}"; }

# Lets cargo compile for a target: through rustup where that works. Usage: need_std TARGET build|check
need_std() {
    if [ ! -e "$sysroot/lib/rustlib/$1/lib/.complete" ]; then
        [ ! -d "$(rustc --print target-libdir --target "$1")" ] || return 0
        ! timeout 120 rustup target add "$1" 2>/dev/null || return 0
        build_std "$@"
    fi
    set_for_target "$1" RUSTFLAGS "--sysroot $sysroot"
    set_for_target "$1" RUSTDOCFLAGS "--sysroot $sysroot"
}

# Puts uv, maturin and Zig on the path.
need_python_tools() {
    tools=$(scripts/python-env tools cross)
    export UV_HTTP_TIMEOUT=${UV_HTTP_TIMEOUT:-600}
    PATH=$tools/bin:$PATH
}

need_windows() {
    need_python_tools
    # Without the preloader, about one start in 4,000 fails: the heap lands on a page that Wine needs.
    scripts/need-packages wine wine64 wine64-preloader gcc-mingw-w64-x86-64-win32 g++-mingw-w64-x86-64-win32
    need_std x86_64-pc-windows-gnu build
    set_runner x86_64-pc-windows-gnu wine
    export WINEPREFIX=$cache/wine WINEDEBUG=-all
    # With no debugger, a process that crashes just ends.
    export WINEDLLOVERRIDES="mscoree=;mshtml=;winemenubuilder.exe=;winedbg.exe="
    if [ ! -e "$WINEPREFIX/.complete" ]; then
        wineboot --init 2>/dev/null
        wine winecfg -v win10
        # Rust's standard library imports this, and older versions of Wine lack it.
        local library=$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll
        [ -e "$library" ] || x86_64-w64-mingw32-gcc -shared -o "$library" scripts/cross/process_prng.c -ladvapi32
        touch "$WINEPREFIX/.complete"
    fi
}

# Sets $windows_python to a directory that has python.exe, with torch and the tests' packages.
need_windows_python() {
    windows_python=$cache/windows-python
    from_conda "$windows_python" --platform win-64 python=3.11
    install_for_windows --group test torch==2.11.0
}

install_for_windows() {
    uv pip install --quiet --python "$tools" --python-platform x86_64-pc-windows-msvc \
        --python-version 3.11 --target "$windows_python/Lib/site-packages" "$@"
}

# Everything for aarch64 is linked by Zig against glibc 2.27, so a newer symbol cannot get in.
need_aarch64() {
    scripts/need-packages qemu-user gcc-aarch64-linux-gnu g++-aarch64-linux-gnu libc6-dev-arm64-cross
    need_python_tools
    local linker=$cache/aarch64-glibc-2.27-cc
    printf '#!/bin/sh\nexec maturin zig cc -- -target aarch64-linux-gnu.2.27 "$@"\n' >"$linker"
    chmod +x "$linker"
    set_for_target aarch64-unknown-linux-gnu LINKER "$linker"
    need_std aarch64-unknown-linux-gnu build
}

# Sets $DLPACK_INCLUDE to a directory with DLPack's own header, which a Python package has a copy of.
need_dlpack() {
    scripts/need-packages pkg-config binutils
    local environment
    environment=$(scripts/python-env ffi)
    DLPACK_INCLUDE=$(echo "$environment"/lib/python*/site-packages/tvm_ffi/3rdparty/dlpack/include)
    export DLPACK_INCLUDE
}
